"""The read API, on which the page and the commands are built, and `retry`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, get_args

import anyio.to_thread
from anyio import CapacityLimiter
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from runtrace.contract.model import Status
from runtrace.contract.refusals import Malformed
from runtrace_sidecar.journal.chunks import Damaged
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import FILTERS, LARGE_TREE_BYTES, Reader
from runtrace_sidecar.journal.schema import State
from runtrace_sidecar.query.otlp_json import as_otlp_json
from runtrace_sidecar.query.overview import Overview
from runtrace_sidecar.query.tree import describe_run, describe_tree
from runtrace_sidecar.receivers.http_receiver import json_response

_MAX_PAGE = 500
_THREADS = 4


class ReadApi:
    def __init__(self, journal: Journal, overview: Overview, trace_url: str | None) -> None:
        self._journal = journal
        self._reader = Reader(journal.path)
        self._overview = overview
        self._trace_url = trace_url

    def routes(self) -> list[Route]:
        return [
            _route("GET", "/v1/runs", self._runs),
            _route("GET", "/v1/runs/{run_id:path}", self._run, threads=1),
            _route("GET", "/v1/status", lambda _: json_response(self._overview.status())),
            _route("GET", "/v1/agents", lambda _: json_response(self._overview.agents())),
            _route("POST", "/v1/retry", self._retry),
        ]

    def _runs(self, request: Request) -> Response:
        query = request.query_params
        if set(query) - {*FILTERS, "cursor", "limit"}:
            raise Malformed(f"the parameters are {', '.join(FILTERS)}, cursor and limit")
        limit = _number(request, "limit", 50, _MAX_PAGE)
        before = _number(request, "cursor", 2**62, 2**62)
        filters = {name: query[name] for name in FILTERS if query.get(name)}
        for name, choices in (("status", get_args(Status)), ("delivery", get_args(State))):
            if filters.get(name, choices[0]) not in choices:
                raise Malformed(f"{name} must be one of {', '.join(choices)}")
        runs = self._reader.runs(filters, before, limit + 1)
        cursor = str(runs[limit - 1].seq) if len(runs) > limit else None
        return json_response({"runs": [describe_run(run) for run in runs[:limit]], "next": cursor})

    def _run(self, request: Request) -> Response:
        # A large tree and a huge request, decoded at once, would take too much memory.
        turn = self._overview.ingest.writer.turn
        try:
            tree = self._reader.tree(request.path_params["run_id"], if_large=turn)
        except Damaged as error:
            return json_response({"error": str(error)}, 410)
        if not tree:
            return json_response({"error": "no run or trace with that id is in the journal"}, 404)
        if request.query_params.get("format") == "otlp":
            return StreamingResponse(as_otlp_json(tree), media_type="application/json")
        link = self._trace_url and self._trace_url.replace("{traceId}", tree.run.trace_id)
        is_large = sum(len(entry.payload.spans) for entry in tree.entries) > LARGE_TREE_BYTES
        with turn if is_large else nullcontext():
            return json_response(describe_tree(tree) | {"traceUrl": link})

    def _retry(self, request: Request) -> Response:
        if not self._overview.exporter:
            error = "the sidecar has no backend; restart it with OTEL_EXPORTER_OTLP_ENDPOINT set"
            return json_response({"error": error}, 409)
        everything = request.query_params.get("all") == "true"
        return json_response({"retried": self._journal.deliveries.retry(everything=everything)})


def _route(
    method: str, path: str, handler: Callable[[Request], Response], threads: int = _THREADS
) -> Route:
    limiter = CapacityLimiter(threads)

    async def off_the_loop(request: Request) -> Any:
        return await anyio.to_thread.run_sync(handler, request, limiter=limiter)

    return Route(path, off_the_loop, methods=[method])


def _number(request: Request, name: str, default: int, most: int) -> int:
    text = request.query_params.get(name) or str(default)
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= most):
        raise Malformed(f"{name} must be a whole number from 1 to {most}")
    return int(text)
