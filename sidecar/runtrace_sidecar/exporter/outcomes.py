"""Every way in which a request to the backend can go wrong.

Only `TOO_LARGE`, `BAD_DATA` and `PARTIAL` say anything about the data, and so can fail a run. OTLP
tells clients not to retry several of the others; we do, since nobody is there to do it by hand.
An error's own words are never kept: they may repeat a header or a span.
"""

from enum import Enum
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from runtrace.contract.labels import label
from runtrace.contract.logs import ThrottledLog
from runtrace_sidecar.exporter.headers import Headers

_warnings = ThrottledLog()


class Cause(Enum):
    """Each value is what to tell the operator about the backend."""

    UNREACHABLE = (
        "cannot be reached; check that it is up, and the endpoint's host, port and protocol"
    )
    TIMEOUT = "did not answer in time; check its load, or raise OTEL_EXPORTER_OTLP_TIMEOUT"
    CERTIFICATE = (
        "has a certificate that is not trusted; check its name and dates, or set "
        "OTEL_EXPORTER_OTLP_CERTIFICATE"
    )
    TLS = "failed the TLS handshake; if it serves plaintext, use an http:// endpoint"
    BUSY = "says that it is overloaded or unavailable; give it more capacity if this lasts"
    TOO_LARGE = "refused a request as too large; raise its size limit"
    BAD_DATA = "refused a request as bad data; its own log says why"
    PARTIAL = "took only part of a request; its own log says why"
    UNAUTHORIZED = "refused the credentials; correct OTEL_EXPORTER_OTLP_HEADERS or --headers-file"
    QUOTA = "says that a quota is used up, and not when to try again; raise that quota"
    REDIRECT = (
        "answered with a redirect, which is never followed; set the endpoint to the final address"
    )
    NOT_FOUND = "has no OTLP trace service there; check the endpoint's port and path"
    NOT_OTLP = "answered with something that is not OTLP, such as a web page; check the endpoint"
    ERROR = "answered with an error; its own log says why"

    @property
    def label(self) -> str:
        return self.name.lower()


class Refusal(NamedTuple):
    cause: Cause
    status: str = ""
    """The HTTP status or gRPC code."""
    delay: float = 0
    """The seconds that the backend asked us to wait."""

    def __str__(self) -> str:
        return f"the backend {self.cause.value}" + (f" ({self.status})" if self.status else "")


def connection_cause(description: str) -> Cause:
    """Neither gRPC nor httpx has types for these; the TLS library's words are all there is."""
    description = description.lower()
    if "certificate" in description or "verif" in description or "peer name" in description:
        return Cause.CERTIFICATE
    return Cause.TLS if "ssl" in description or "tls" in description else Cause.UNREACHABLE


def read_success(answer: ExportTraceServiceResponse, headers: Headers) -> Refusal | None:
    """A partial success that rejects nothing is a warning, which OTLP asks us to pass on."""
    partial = answer.partial_success
    if partial.rejected_spans:
        return Refusal(Cause.PARTIAL)
    if message := partial.error_message:
        secrets = {word for value in headers.values() for word in str(value).split()}
        for secret in sorted(secrets, key=len, reverse=True):
            message = message.replace(secret, "***")
        _warnings.warn("partial", f"the backend took a request, but warns: {label(message)}")
    return None
