"""The HTTP door: JSON ingest, and the guard that every route stands behind."""

import gzip
import io
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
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
from runtrace_sidecar.ingest.requests import HUGE_BYTES, Verdict
from runtrace_sidecar.receivers.access import Access, check_host
from runtrace_sidecar.receivers.uploads import Body, Uploads

Endpoint = Callable[[Request], Awaitable[Response]]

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
    def __init__(self, ingest: Ingest, access: Access, uploads: Uploads) -> None:
        self._ingest = ingest
        self._access = access
        self._uploads = uploads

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

        def submit(body: bytes) -> Future[Verdict]:
            def split() -> list[from_json.Encoded]:
                return from_json.split_body(
                    _unzip(body) if encoding == "gzip" else body, lines=lines
                )

            work = requests.Request(service, batch_id, report, split, requests.JSON, spool)
            return self._ingest.submit(work)

        if (size := int(headers.get("content-length", MAX_REQUEST_BYTES))) > MAX_REQUEST_BYTES:
            raise TooLarge(_TOO_LARGE)
        verdict = await self._uploads.take(size, lambda: _read_body(request, encoding), submit)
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


async def _read_body(request: Request, encoding: str) -> Body:
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            if body.tell() > MAX_REQUEST_BYTES:
                raise TooLarge(_TOO_LARGE)
    except ClientDisconnect:
        raise Unavailable("the body did not arrive whole") from None
    data = body.getvalue()
    is_huge = len(data) > HUGE_BYTES or (encoding == "gzip" and _unzips_past(HUGE_BYTES, data))
    return Body(data, is_huge)


def _unzips_past(limit: int, body: bytes) -> bool:
    with suppress(OSError, EOFError, zlib.error):  # The pipeline will say what is wrong.
        return gzip.GzipFile(fileobj=io.BytesIO(body)).seek(limit + 1) > limit
    return False


def _unzip(body: bytes) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise Malformed("the body is not whole gzip data") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise TooLarge(_TOO_LARGE)
    return body
