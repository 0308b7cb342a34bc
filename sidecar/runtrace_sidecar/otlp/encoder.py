"""Encodes a segment's ended spans as entries of `ScopeSpans.spans`."""

import io
from collections.abc import Mapping

from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract import metadata
from runtrace.contract.content import FREE_TEXT, free_text_in
from runtrace.contract.limits import MAX_FIELD_CHARS, MAX_NAME_CHARS, MIB
from runtrace.contract.model import Annotation, Attributes, Cost
from runtrace.contract.refusals import BadRecord
from runtrace_sidecar.otlp import fragments, mapping, templates, values
from runtrace_sidecar.otlp.content import encode_content
from runtrace_sidecar.otlp.fragments import EVENT_ATTRIBUTE, SPAN_ATTRIBUTE, Memo
from runtrace_sidecar.otlp.values import Encoder, key_value
from runtrace_sidecar.processors.normalise import END_OF_TIME
from runtrace_sidecar.spans import RunHeader, Segment, TypedSpan

MAX_EVENTS = 1000
_MAX_EVENT_BYTES = MIB
_SPANS_AT_ONCE = 256
_KNOWS_IF_REMOTE = otlp.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = otlp.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK

_run_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_ID, MAX_NAME_CHARS)
_parent_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_PARENT_ID, MAX_NAME_CHARS)
_root_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_ROOT_ID, MAX_NAME_CHARS)
_session = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.SESSION, MAX_FIELD_CHARS)
_user = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.USER, MAX_FIELD_CHARS)
_amount = fragments.float_attribute(SPAN_ATTRIBUTE, mapping.COST_AMOUNT)
_currency = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.COST_CURRENCY, MAX_FIELD_CHARS)

_run_encoders = values.encoders(SPAN_ATTRIBUTE, metadata.RUN, FREE_TEXT)
_other_span_encoders = values.encoders(SPAN_ATTRIBUTE, metadata.ANY_SPAN, FREE_TEXT)
_span_encoders: dict[str | None, Memo[str, Encoder]] = {
    kind: values.encoders(SPAN_ATTRIBUTE, metadata.ANY_SPAN | known, FREE_TEXT)
    for kind, known in metadata.SPANS.items()
}
_other_event_encoders = values.encoders(EVENT_ATTRIBUTE, {}, FREE_TEXT)
_event_encoders = {
    name: values.encoders(EVENT_ATTRIBUTE, known, free_text_in(name))
    for name, known in metadata.ANNOTATIONS.items()
}


def encode(segment: Segment, max_bytes: int) -> bytes:
    """The run's own span comes first, if it has ended. Raises BadRecord past `max_bytes`."""
    run = segment.run
    # Langfuse filters by session, user and tags only if every span carries them.
    shared = _session(run.session_id) if run.session_id else b""
    if run.user_id:
        shared += _user(run.user_id)
    if run.tags:
        shared += b"".join([templates.tags[tag] for tag in run.tags.items()])
    flags = run.flags | _KNOWS_IF_REMOTE
    encoded = b""
    if segment.ends_run:
        remote = _REMOTE if run.span.parent_id and not run.parent_run_id else 0
        body = _run_body(run) + templates.flags[flags | remote]
        encoded = fragments.spans(run.trace_id, [run.span], [body], shared)
    if spans := segment.spans:
        shared += templates.flags[flags]
        if len(spans) <= _SPANS_AT_ONCE:
            encoded += fragments.spans(run.trace_id, spans, _span_bodies(spans), shared)
        else:
            encoded = _with_many_spans(encoded, segment, shared, max_bytes)
    if len(encoded) > max_bytes:
        message = f"over {max_bytes / MIB:g} MiB as OTLP, the most that the journal takes"
        raise BadRecord("spans", message, "too_large")
    return encoded


def _with_many_spans(head: bytes, segment: Segment, shared: bytes, max_bytes: int) -> bytes:
    """It stops soon after `max_bytes`, since what every span repeats can multiply a record."""
    encoded = io.BytesIO()
    encoded.write(head)
    for start in range(0, len(segment.spans), _SPANS_AT_ONCE):
        spans = segment.spans[start : start + _SPANS_AT_ONCE]
        encoded.write(fragments.spans(segment.run.trace_id, spans, _span_bodies(spans), shared))
        if encoded.tell() > max_bytes:
            break
    return encoded.getvalue()


def _run_body(run: RunHeader) -> bytes:
    span = run.span
    body = templates.runs[span.kind, span.name, span.status, span.code] + _run_id(run.run_id)
    if run.parent_run_id:
        body += _parent_id(run.parent_run_id)
    if run.root_run_id:
        body += _root_id(run.root_run_id)
    if span.usage:
        body += templates.rolled_up_usage(span.usage)
    if run.links or run.dropped_links:
        body += _links(run)
    if span.attributes:
        body += _attributes(_run_encoders, span.attributes)
    if span.annotations or span.cost or span.content or span.withheld:
        body += _detail(span)
    return body


def _span_bodies(spans: list[TypedSpan]) -> list[bytes]:
    bodies = []
    for span in spans:
        kind = span.kind
        if span.addendum:
            body = _addendum_body(span)
        elif kind == "model":
            embeds = span.attributes and span.attributes.get("operation") == mapping.EMBEDDINGS
            calls = templates.embeddings if embeds else templates.calls
            body = calls[span.name, span.provider, span.status, span.code]
            if span.usage:
                body += templates.call_usage(span.usage)
        else:
            body = templates.spans[kind, span.name, span.status, span.code]
            if span.usage:
                body += templates.rolled_up_usage(span.usage)
        if span.attributes:
            encoders = _span_encoders.get(kind, _other_span_encoders)
            for key, value in span.attributes.items():
                body += encoders[key](value)
        if span.annotations or span.cost or span.content or span.withheld:
            body += _detail(span)
        bodies.append(body)
    return bodies


def _addendum_body(span: TypedSpan) -> bytes:
    body = templates.addenda[span.kind, span.name, span.status, span.code]
    encode_usage = templates.call_usage if span.kind == "model" else templates.rolled_up_usage
    return body + encode_usage(span.usage) if span.usage else body


def _attributes(encoders: Mapping[str, Encoder], attributes: Attributes) -> bytes:
    return b"".join([encoders[key](value) for key, value in attributes.items()])


def _detail(span: TypedSpan) -> bytes:
    encoded = _cost(span.cost) if span.cost else b""
    if span.content:
        encoded += encode_content(span)
    if span.annotations:
        encoded += _events(span.annotations, span.started_at)
    return encoded + templates.dropped_attributes[span.withheld]


def _cost(cost: Cost) -> bytes:
    return _amount(cost.amount or 0) + (_currency(cost.currency) if cost.currency else b"")


def _events(annotations: list[Annotation[int]], fallback_time: int) -> bytes:
    events: list[bytes] = []
    room = _MAX_EVENT_BYTES
    for note in annotations[:MAX_EVENTS]:
        encoders = _event_encoders.get(note.name, _other_event_encoders)
        rest = _attributes(encoders, note.attributes or {})
        rest += templates.dropped_from_event[note.withheld]
        time = note.timestamp if 0 < note.timestamp < END_OF_TIME else fallback_time
        event = fragments.event(time, note.name[:MAX_NAME_CHARS] or "event", rest)
        if (room := room - len(event)) < 0:
            break
        events.append(event)
    if left_out := len(annotations) - len(events):
        events.append(templates.dropped_events[left_out])
    return b"".join(events)


def _links(run: RunHeader) -> bytes:
    span = otlp.Span(dropped_links_count=run.dropped_links)
    for link in run.links or ():
        added = span.links.add(trace_id=link.trace_id, span_id=link.span_id, flags=link.flags)
        if link.relation:
            relation = link.relation[:MAX_FIELD_CHARS]
            added.attributes.append(key_value(mapping.LINK_RELATION, relation))
    return span.SerializeToString()
