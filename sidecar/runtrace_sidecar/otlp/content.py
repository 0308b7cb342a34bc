"""Encodes a span's content. Messages in the GenAI conventions' shape go under their own keys."""

from typing import Any

import msgspec
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract.content import CONTENT_KINDS
from runtrace.contract.limits import MAX_CONTENT_BYTES, MAX_NAME_CHARS, MIB
from runtrace_sidecar.otlp import values
from runtrace_sidecar.otlp.fragments import SPAN_ATTRIBUTE
from runtrace_sidecar.spans import TypedSpan

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_MESSAGE_KEYS = {
    "run.input": _INPUT,
    "run.output": _OUTPUT,
    "model.input": _INPUT,
    "model.output": _OUTPUT,
}
_encoders = {
    key: values.content(SPAN_ATTRIBUTE, key) for key in (*CONTENT_KINDS.values(), _INPUT, _OUTPUT)
}


def encode_content(span: TypedSpan) -> bytes:
    by_key: dict[str, list[Any]] = {}
    conversations: dict[str, list[Any]] = {}
    for item in span.content or ():
        plain_key, messages_key = CONTENT_KINDS[item.kind], _MESSAGE_KEYS.get(item.kind)
        if not (messages_key and _is_conversation(item.value)):
            by_key.setdefault(plain_key, []).append(item.value)
            continue
        conversations.setdefault(messages_key, []).extend(item.value)
        if item.kind.startswith("run."):  # Phoenix lists a trace by its root's plain values.
            by_key.setdefault(plain_key, []).append(_text_of(item.value))
    encoded = b"".join(
        _encoders[key](found if len(found) > 1 else found[0]) for key, found in by_key.items()
    )
    for key, messages in conversations.items():
        if key == _OUTPUT:  # The conventions require a reason.
            messages = [{"finish_reason": "unknown"} | each for each in messages]
        encoded += _encoders[key](_fitted(messages))
    if span.status == "failed" and (said := by_key.get(CONTENT_KINDS["error.message"])):
        text = values.as_text(said[-1])[:MAX_NAME_CHARS]
        # Protobuf merges this with the status that the span's template has.
        status = otlp.Status(code=otlp.Status.STATUS_CODE_ERROR, message=text)
        encoded += otlp.Span(status=status).SerializeToString()
    return encoded


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("parts"), list)


def _text_of(messages: list[Any]) -> str:
    parts = (part for each in messages for part in each["parts"] if isinstance(part, dict))
    return "\n".join(str(part.get("content")) for part in parts if part.get("type") == "text")


def _fitted(messages: list[Any]) -> str:
    """JSON that is cut short cannot be drawn, so the texts in it are cut instead.

    No plugin sends a MiB, and so much is not worth the copies.
    """
    longest = MAX_CONTENT_BYTES
    while MAX_CONTENT_BYTES < len(msgspec.json.encode(messages)) < MIB and longest > 100:
        longest //= 2
        messages = _shortened(messages, longest)
    return values.as_text(messages)


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, list):
        return [_shortened(each, longest) for each in value]
    if isinstance(value, dict):
        return {key: _shortened(each, longest) for key, each in value.items()}
    return value[:longest] if isinstance(value, str) else value
