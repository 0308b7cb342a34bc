"""Every way in which a request to the backend can go wrong, and what we do about it.

The backend's own words are never kept: they may repeat a header or a span.
"""

from enum import Enum
from typing import Literal, NamedTuple


# fmt: off
class Cause(Enum):
    """What to do, the reason to count if the runs fail, and what to tell the operator."""

    action: Literal["retry", "split", "fail"]

    def __init__(self, action: Literal["retry", "split", "fail"], reason: str, advice: str) -> None:
        self.action = action
        self.reason = reason
        self.advice = advice

    UNREACHABLE = (
        "retry", "",
        "cannot be reached; check that it is up, and the endpoint's host, port and protocol",
    )
    TIMEOUT = (
        "retry", "",
        "did not answer in time; check its load, or raise OTEL_EXPORTER_OTLP_TIMEOUT",
    )
    CERTIFICATE = (
        "retry", "",
        "has a certificate that is not trusted; check its name and dates, or set "
        "OTEL_EXPORTER_OTLP_CERTIFICATE",
    )
    TLS = (
        "retry", "",
        "failed the TLS handshake; if it serves plaintext, use an http:// endpoint",
    )
    BUSY = (
        "retry", "",
        "is overloaded or unavailable; give it more capacity if this lasts",
    )
    TOO_LARGE = (
        "split", "too_large",
        "refused a request as too large; raise its size limit",
    )
    BAD_DATA = (
        "split", "backend_rejected",
        "refused a request as bad data; its own log says why",
    )
    PARTIAL = (
        "fail", "backend_partial",
        "took only part of a request; its own log says why",
    )
    UNAUTHORIZED = (
        "fail", "backend_unauthorized",
        "refused the credentials; correct OTEL_EXPORTER_OTLP_HEADERS",
    )
    QUOTA = (
        "fail", "backend_error",
        "says that a quota is used up, and not when to try again; raise that quota",
    )
    REDIRECT = (
        "fail", "backend_error",
        "answered with a redirect, which is never followed; set the endpoint to the final address",
    )
    NOT_FOUND = (
        "fail", "backend_error",
        "has no OTLP trace service there; check the endpoint's port and path",
    )
    NOT_OTLP = (
        "fail", "backend_error",
        "answered with something that is not OTLP, such as a web page; check the endpoint",
    )
    ERROR = (
        "fail", "backend_error",
        "answered with an error; its own log says why",
    )


# fmt: on


class Failure(NamedTuple):
    cause: Cause
    status: str = ""
    """The HTTP status or gRPC code."""
    delay: float = 0
    """The seconds that the backend asked us to wait."""

    def __str__(self) -> str:
        return f"the backend {self.cause.advice}" + (f" ({self.status})" if self.status else "")


def connection_cause(description: str) -> Cause:
    """Neither gRPC nor httpx has types for these; the TLS library's words are all there is."""
    description = description.lower()
    if "certificate" in description or "verif" in description or "peer name" in description:
        return Cause.CERTIFICATE
    return Cause.TLS if "ssl" in description or "tls" in description else Cause.UNREACHABLE
