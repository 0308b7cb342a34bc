"""Our dealings with OpenTelemetry. A host that has not imported its API pays for none of them."""

import functools
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

if TYPE_CHECKING:
    from runtrace.recorder.otel_context import Enclosure
    from runtrace.recorder.spans import Span

API = "opentelemetry.trace"


@functools.cache
def _bridge() -> ModuleType:
    from runtrace.recorder import otel_context

    return otel_context


def make_current(span: "Span") -> "Enclosure | None":
    """Until the result's `leave()`."""
    if API not in sys.modules or not span.is_exported:  # The host's spans would have no parent.
        return None
    bridge = _bridge()
    return bridge.Enclosure(span) if bridge.KEEPS_OUR_CONTEXT else None


def ambient_traceparent() -> str:
    """The host's own current span, or ""."""
    context = _bridge().host_span().get_span_context() if API in sys.modules else None
    return as_traceparent(context) if context and context.is_valid else ""


def host_resource() -> dict[str, Any]:
    """OTEL_RESOURCE_ATTRIBUTES, with the resource of the host's tracer provider on top."""
    pairs = (each.partition("=") for each in os.getenv("OTEL_RESOURCE_ATTRIBUTES", "").split(","))
    attributes: dict[str, Any] = {key.strip(): unquote(value.strip()) for key, _, value in pairs}
    provider = sys.modules[API].get_tracer_provider() if API in sys.modules else None
    theirs = dict(getattr(getattr(provider, "resource", None), "attributes", {}))
    if str(theirs.get("service.name")).startswith("unknown_service"):  # The SDK's default.
        del theirs["service.name"]
    return attributes | theirs


def as_traceparent(context: Any) -> str:
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
