"""The metrics listener: /metrics, /healthz and /readyz, and nothing else."""

from collections.abc import Callable

import anyio.to_thread
from anyio import CapacityLimiter
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from runtrace.contract.refusals import Forbidden
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.receivers.access import check_host
from runtrace_sidecar.receivers.http_receiver import refusal_response


def probes_app(
    collector: Collector, journal: Journal, is_alive: Callable[[], bool], *, local: bool
) -> Starlette:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)

    one_at_a_time = CapacityLimiter(1)

    async def metrics(request: Request) -> Response:
        try:
            if local:
                check_host(request.headers.get("host"))
        except Forbidden as refusal:
            return refusal_response(refusal)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        body = await anyio.to_thread.run_sync(encode, registry, limiter=one_at_a_time)
        return Response(body, headers={"content-type": content_type})

    async def alive(request: Request) -> Response:
        return PlainTextResponse("ok\n") if is_alive() else PlainTextResponse("stuck\n", 500)

    async def ready(request: Request) -> Response:
        pending = journal.counters.held("pending").size
        full = pending > journal.budget.capacity - journal.budget.request
        problem = journal.database.problem or ("the journal is nearly full" if full else None)
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    return Starlette(
        routes=[Route("/metrics", metrics), Route("/healthz", alive), Route("/readyz", ready)]
    )
