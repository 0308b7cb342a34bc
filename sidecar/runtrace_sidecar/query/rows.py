"""Reads stored OTLP back into rows, so that views show what a backend gets."""

from collections.abc import Iterable
from sys import intern
from typing import Any

from msgspec import Struct
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract.framing import in_pieces
from runtrace.contract.limits import MIB
from runtrace.contract.model import Cost, Usage
from runtrace_sidecar.otlp import mapping
from runtrace_sidecar.query.facts import Event, Fact, facts
from runtrace_sidecar.spans import TypedSpan


class Row(Struct, rename="camel", omit_defaults=True, gc=False):
    """A span or, if `missing` is "parent" or "child", a run that has not arrived.

    Times are Unix milliseconds. A span that is still running ends now.
    """

    span_id: str
    run_id: str
    name: str
    started_at: float
    ended_at: float
    parent_span_id: str = ""
    depth: int = -1
    is_run: bool = False
    missing: str | None = None
    attributes: dict[str, Any] = {}
    dropped_attributes: int = 0
    events: list[Event] = []
    links: list[dict[str, Any]] = []
    facts: list[Fact] = []


def read_rows(run_id: str, spans: bytes) -> list[Row]:
    parsed = map(otlp.ScopeSpans.FromString, in_pieces(spans, MIB))
    return [_row(run_id, span) for piece in parsed for span in piece.spans[:]]


def _row(run_id: str, span: otlp.Span) -> Row:
    attributes = _attributes(span.attributes[:])
    events = [
        Event(event.name, event.time_unix_nano / 1e6, _attributes(event.attributes))
        for event in span.events[:]
    ]
    links = [
        {
            "traceId": link.trace_id.hex(),
            "spanId": link.span_id.hex(),
            "relation": _attributes(link.attributes).get(mapping.LINK_RELATION),
        }
        for link in span.links[:]
    ]
    return Row(
        span.span_id.hex(),
        run_id,
        span.name,
        span.start_time_unix_nano / 1e6,
        span.end_time_unix_nano / 1e6,
        span.parent_span_id.hex(),
        is_run=mapping.RUN_ID in attributes,
        attributes=attributes,
        dropped_attributes=span.dropped_attributes_count,
        events=events,
        links=links,
        facts=facts(attributes, events, _cost(attributes)),
    )


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {intern(pair.key): (value := pair.value).string_value or _value(value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value") or "string_value"
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def _cost(attributes: dict[str, Any]) -> Cost | None:
    amount = attributes.get(mapping.COST_AMOUNT)
    return None if amount is None else Cost(amount, attributes.get(mapping.COST_CURRENCY))


def as_typed_span(row: Row) -> TypedSpan:
    """With all that the rules of spending look at."""
    value = row.attributes.get
    adds_to = value(mapping.ADDENDUM_TO)
    kind = adds_to or value(mapping.RUN_KIND if row.is_run else mapping.SPAN_KIND)
    is_call = kind == "model" and not row.is_run
    counts = list(map(value, mapping.CALL_USAGE if is_call else mapping.ROLLED_UP_USAGE))
    return TypedSpan(
        span_id=b"",
        parent_id=b"",
        started_at=int(row.started_at * 1e6),
        ended_at=int(row.ended_at * 1e6),
        status=value(mapping.STATUS, "completed"),
        code=None,
        kind=kind,
        name=None,
        usage=Usage(*counts) if any(count is not None for count in counts) else None,
        cost=_cost(row.attributes),
        addendum=adds_to is not None,
    )
