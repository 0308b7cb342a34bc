"""OTLP over HTTP, with protobuf bodies."""

import gzip
import json
import time
from email.utils import mktime_tz, parsedate_tz

import httpx
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from runtrace import __version__
from runtrace.contract.limits import MIB
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.outcomes import Cause, Refusal, connection_cause, read_success

_MAX_RESPONSE_BYTES = 4 * MIB
_CAUSES = {
    400: Cause.BAD_DATA,
    401: Cause.UNAUTHORIZED,
    403: Cause.UNAUTHORIZED,
    404: Cause.NOT_FOUND,
    405: Cause.NOT_FOUND,
    408: Cause.TIMEOUT,
    413: Cause.TOO_LARGE,
    **dict.fromkeys(range(300, 400), Cause.REDIRECT),
    **dict.fromkeys((429, 502, 503, 504), Cause.BUSY),
}


class HttpTransport:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._client = httpx.Client(
            transport=httpx.HTTPTransport(
                verify=backend.tls_context() if backend.url.scheme == "https" else False,
                proxy=backend.proxy(),
                uds=backend.socket_path,
            ),
            timeout=backend.timeout,
            trust_env=False,
            headers={"user-agent": f"runtrace-sidecar/{__version__} (Python)"},
        )

    def close(self) -> None:
        self._client.close()

    def send(self, request: bytes) -> Refusal | None:
        if self._backend.gzip:
            request = gzip.compress(request, compresslevel=1)
        try:
            return self._exchange(request)
        except httpx.TimeoutException:
            return Refusal(Cause.TIMEOUT)
        except httpx.DecodingError:
            return Refusal(Cause.NOT_OTLP)
        except httpx.TransportError as error:
            return Refusal(connection_cause(str(error)))

    def _exchange(self, request: bytes) -> Refusal | None:
        # httpx times each read, so a reply that drips in needs a deadline of its own.
        deadline = time.monotonic() + (self._backend.timeout or float("inf"))
        # An iterator, since httpx's request and response form a cycle that would keep the body.
        body, given = iter([request]), self._backend.current_headers()
        headers = given | {
            "content-type": "application/x-protobuf",
            "content-length": str(len(request)),
            **({"content-encoding": "gzip"} if self._backend.gzip else {}),
        }
        url = self._backend.url.geturl()
        with self._client.stream("POST", url, content=body, headers=headers) as response:
            status = f"HTTP {response.status_code}"
            if not response.is_success:
                cause = _CAUSES.get(response.status_code, Cause.ERROR)
                return Refusal(cause, status, _delay(response.headers.get("retry-after", "")))
            reply = b""
            for chunk in response.iter_bytes():
                reply += chunk
                if len(reply) > _MAX_RESPONSE_BYTES:
                    return Refusal(Cause.NOT_OTLP, status)
                if time.monotonic() > deadline:
                    return Refusal(Cause.TIMEOUT)
        answer = _parse(reply, response.headers.get("content-type", ""))
        return Refusal(Cause.NOT_OTLP, status) if answer is None else read_success(answer, given)


def _parse(reply: bytes, content_type: str) -> ExportTraceServiceResponse | None:
    answer = ExportTraceServiceResponse()
    try:
        if reply and "html" in content_type:
            return None
        if reply and "json" in content_type:  # Langfuse answers protobuf with JSON.
            if not isinstance(fields := json.loads(reply), dict) or fields.get("error"):
                return None
            json_format.ParseDict(fields, answer, ignore_unknown_fields=True)
        else:
            answer.ParseFromString(reply)
    except (DecodeError, json_format.ParseError, ValueError):
        return None
    return answer


def _delay(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date and date[0] < 9999 else 0
