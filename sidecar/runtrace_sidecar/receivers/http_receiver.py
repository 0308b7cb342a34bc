"""The HTTP door: JSON ingest, and the guard that every route stands behind."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from runtrace.contract import from_json
from runtrace.contract.limits import MAX_REQUEST_BYTES, MIB
from runtrace.contract.refusals import Forbidden, Malformed, Refused, TooLarge, Unavailable
from runtrace_sidecar.ingest import requests
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.receivers.access import Access, check_host

Endpoint = Callable[[Request], Awaitable[Response]]

_MAX_BUFFERED_BYTES = 4 * MAX_REQUEST_BYTES
_BODY_SECONDS = 60
_TOO_LARGE = f"a body may be at most {MAX_REQUEST_BYTES // MIB} MiB, before and after gzip"
_STATUSES: dict[str, tuple[int, dict[str, str]]] = {
    "malformed": (400, {}),
    "unauthorized": (401, {"www-authenticate": "Bearer"}),
    "forbidden": (403, {}),
    "too_large": (413, {}),
    "unavailable": (503, {"retry-after": "1"}),
}
_PREFLIGHT = {
    "access-control-allow-methods": "POST",
    "access-control-allow-headers": "authorization, content-type, content-encoding, "
    "idempotency-key, runtrace-report",
    "access-control-allow-private-network": "true",
    "access-control-max-age": "7200",
}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def refusal_response(refusal: Refused) -> Response:
    return json_response({"error": str(refusal)}, *_STATUSES[refusal.reason])


class HttpReceiver:
    def __init__(self, ingest: Ingest, access: Access) -> None:
        self._ingest = ingest
        self._access = access
        self._buffered = 0

    def app(self, api: list[Route], page: list[Route]) -> Starlette:
        routes = [Route("/v1/runs", self._guard(self._post, "post"), methods=["POST", "OPTIONS"])]
        for need, group in (("read", api), ("nothing", page)):
            routes += [
                Route(r.path, self._guard(r.endpoint, need), methods=r.methods) for r in group
            ]
        return Starlette(routes=routes)

    def _guard(self, endpoint: Endpoint, need: str) -> Endpoint:
        async def guarded(request: Request) -> Response:
            origin = request.headers.get("origin")
            invited = need == "post" and origin in self._access.allowed_origins
            try:
                self._check(request, need, None if invited else origin)
                response = await endpoint(request)
            except Refused as refusal:
                if need == "post":
                    self._ingest.refused_requests[refusal.reason] += 1
                response = refusal_response(refusal)
            if origin and invited:
                response.headers["access-control-allow-origin"] = origin
                response.headers["access-control-expose-headers"] = "retry-after"
            response.headers["cache-control"] = "no-store"
            response.headers["x-content-type-options"] = "nosniff"
            return response

        return guarded

    def _check(self, request: Request, need: str, origin: str | None) -> None:
        access, host = self._access, request.headers.get("host")
        if origin is not None and origin.partition("://")[2] != host:
            raise Forbidden("another origin may only post runs, and only with --allow-origin")
        if access.posting_is_open if need == "post" else access.reading_is_open:
            check_host(host)
        elif need == "read":
            access.check_reading(request.headers.get("authorization"))
        elif need == "post" and request.method != "OPTIONS":
            access.check_posting(request.headers.get("authorization"))

    async def _post(self, request: Request) -> Response:
        if request.method == "OPTIONS":
            return Response(status_code=204, headers=_PREFLIGHT)
        headers = request.headers
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise Malformed("Content-Encoding must be gzip or absent")
        report = from_json.decode_report(text) if (text := headers.get("runtrace-report")) else None
        lines = any(kind in headers.get("content-type", "") for kind in ("ndjson", "jsonl"))
        service, batch_id = request.query_params.get("service"), headers.get("idempotency-key")
        spool = request.query_params.get("spool")
        async with self._body(request) as body:

            def split() -> list[from_json.Encoded]:
                return from_json.split_body(
                    _unzip(body) if encoding == "gzip" else body, lines=lines
                )

            work = requests.Request(service, batch_id, report, split, from_json.decode_run, spool)
            verdict = await asyncio.wrap_future(self._ingest.submit(work))
        rejected = [
            {
                "index": index,
                "runId": bad.run_id or None,
                "reason": bad.reason,
                "issues": [{"path": bad.path, "message": bad.message}],
            }
            for index, bad in sorted(verdict.rejected.items())
        ]
        answer: dict[str, Any] = {
            "accepted": verdict.accepted,
            "duplicates": verdict.duplicates,
            "rejected": rejected,
        }
        if spool is not None:
            policy = self._ingest.policy
            answer["policy"] = {
                "content": policy.content,
                "attributes": policy.allowed,
                "redact": policy.redact,
            }
            answer["sidecarId"] = verdict.sidecar_id
        return json_response(answer)

    @asynccontextmanager
    async def _body(self, request: Request) -> AsyncIterator[bytes]:
        """The body, counted against what all requests together may hold in memory."""
        if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise TooLarge(_TOO_LARGE)
        body = io.BytesIO()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    self._buffered += body.write(chunk)
                    if body.tell() > MAX_REQUEST_BYTES:
                        raise TooLarge(_TOO_LARGE)
                    if self._buffered > _MAX_BUFFERED_BYTES:
                        raise Unavailable("too many large requests at once")
            yield body.getvalue()
        except (ClientDisconnect, TimeoutError):
            raise Unavailable("the body did not arrive whole") from None
        finally:
            self._buffered -= body.tell()
            body.close()


def _unzip(body: bytes) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise Malformed("the body is not whole gzip data") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise TooLarge(_TOO_LARGE)
    return body
