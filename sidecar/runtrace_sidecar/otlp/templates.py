"""The parts of spans that repeat, encoded once and cached."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract.limits import MAX_FIELD_CHARS, MAX_NAME_CHARS
from runtrace.contract.model import Usage
from runtrace_sidecar.otlp import fragments, mapping, values
from runtrace_sidecar.otlp.fragments import MANY_NAMES, SPAN_ATTRIBUTE, SPAN_NAME, Memo
from runtrace_sidecar.otlp.mapping import RUN_KIND, SPAN_KIND
from runtrace_sidecar.processors.accounting import SKILL_TOOL


def _span(**fields: Any) -> bytes:
    return otlp.Span(**fields).SerializeToString()


_MAX_COUNT = 2**32 - 1
_SKILL_LOAD = _span(attributes=[values.key_value(mapping.SKILL_LOAD, True)])
_texts = Memo[str, values.Encoder](
    lambda key: fragments.text_attribute(SPAN_ATTRIBUTE, key, MAX_NAME_CHARS)
)


def _unnamed(key: tuple[str, str, str, str, str | None]) -> bytes:
    kind_key, kind, shaped_as, status, code = key
    shape = mapping.SHAPES.get((kind_key, shaped_as), mapping.PLAIN)
    attributes = shape.attributes | mapping.outcome(status, code or "")
    if kind:
        attributes[kind_key] = kind[:MAX_FIELD_CHARS]
    return _span(
        kind=otlp.Span.SPAN_KIND_CLIENT if shape.client else otlp.Span.SPAN_KIND_INTERNAL,
        attributes=[values.key_value(*pair) for pair in attributes.items()],
        status=otlp.Status(code=otlp.Status.STATUS_CODE_ERROR) if status == "failed" else None,
    )


_unnamed_templates = Memo(_unnamed)


def _template(
    kind_key: str, kind: str, subject: str, status: str, code: str | None, shaped_as: str = ""
) -> bytes:
    """Only what holds the name is encoded anew, so that thousands of names stay cheap."""
    shaped_as = shaped_as or kind
    shape = mapping.SHAPES.get((kind_key, shaped_as), mapping.PLAIN)
    name = mapping.span_name(kind_key, shaped_as, subject)
    encoded = fragments.field(SPAN_NAME, name[:MAX_NAME_CHARS].encode())
    if subject and shape.subject_key:
        encoded += _texts[shape.subject_key](subject)
    return encoded + _unnamed_templates[kind_key, kind, shaped_as, status, code]


def _call(key: tuple[str | None, str | None, str, str | None], shaped_as: str = "") -> bytes:
    model, provider, status, code = key
    encoded = _template(
        SPAN_KIND, "model", (model or "")[:MAX_FIELD_CHARS], status, code, shaped_as
    )
    return encoded + _texts[mapping.PROVIDER](provider[:MAX_FIELD_CHARS]) if provider else encoded


def _inner(key: tuple[str | None, str | None, str, str | None]) -> bytes:
    kind, name, status, code = key
    encoded = _template(SPAN_KIND, kind or "", name or "", status, code)
    if kind == "memory":
        operation = name if name in mapping.MEMORY_OPERATIONS else kind
        return encoded + _texts[mapping.OPERATION](operation)
    return encoded + _SKILL_LOAD if kind == "tool" and name == SKILL_TOOL else encoded


def _addendum(key: tuple[str | None, str | None, str, str | None]) -> bytes:
    """Neither its name nor its operation is a call's, so that no backend counts it as one."""
    kind, name, status, code = key
    encoded = _template(SPAN_KIND, "addendum", f"late: {name or kind or 'span'}", status, code)
    subject_key = mapping.SHAPES.get((SPAN_KIND, kind or ""), mapping.PLAIN).subject_key
    if name and subject_key:
        encoded += _texts[subject_key](name)
    return encoded + _texts[mapping.ADDENDUM_TO](kind or "")


# By (kind, name, status, code) or, for model calls, (model, provider, status, code).
runs = Memo[Any, bytes](lambda key: _template(RUN_KIND, *key), MANY_NAMES)
calls = Memo(_call, MANY_NAMES)
embeddings = Memo[Any, bytes](lambda key: _call(key, mapping.EMBEDDINGS))
spans = Memo(_inner, MANY_NAMES)
addenda = Memo(_addendum)

tags = Memo[tuple[str, str], bytes](lambda tag: _tag(*tag))
flags = Memo[int, bytes](lambda flags: _span(flags=flags))
dropped_attributes = Memo[int, bytes](
    lambda count: _span(dropped_attributes_count=min(count, _MAX_COUNT))
)
dropped_events = Memo[int, bytes](lambda count: _span(dropped_events_count=count))
dropped_from_event = Memo[int, bytes](
    lambda count: otlp.Span.Event(
        dropped_attributes_count=min(count, _MAX_COUNT)
    ).SerializeToString()
)


def _tag(key: str, value: str) -> bytes:
    return values.anything(SPAN_ATTRIBUTE, mapping.TAG_PREFIX + key)(value)


def _usage_encoder(keys: Sequence[str]) -> Callable[[Usage], bytes]:
    inputs, outputs, total, cache_read, cache_write, reasoning = (
        fragments.int_attribute(SPAN_ATTRIBUTE, key) for key in keys
    )

    def encode(usage: Usage) -> bytes:
        encoded = b"" if usage.input_tokens is None else inputs(usage.input_tokens)
        if usage.output_tokens is not None:
            encoded += outputs(usage.output_tokens)
        if usage.total_tokens is not None:
            encoded += total(usage.total_tokens)
        if usage.cache_read_tokens is not None:
            encoded += cache_read(usage.cache_read_tokens)
        if usage.cache_write_tokens is not None:
            encoded += cache_write(usage.cache_write_tokens)
        if usage.reasoning_tokens is not None:
            encoded += reasoning(usage.reasoning_tokens)
        return encoded

    return encode


call_usage = _usage_encoder(mapping.CALL_USAGE)
rolled_up_usage = _usage_encoder(mapping.ROLLED_UP_USAGE)
