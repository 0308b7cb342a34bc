"""Encodes attribute values that the policy has let through."""

from collections.abc import Callable
from typing import Any

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue

from runtrace.contract.content import CONTENT_KINDS, is_code
from runtrace.contract.limits import MAX_CONTENT_BYTES, MAX_NAME_CHARS
from runtrace.contract.metadata import Key, Metadata
from runtrace_sidecar.otlp import fragments, mapping
from runtrace_sidecar.otlp.fragments import Memo

Encoder = Callable[[Any], bytes]


def key_value(key: str, value: object) -> KeyValue:
    """Any value as an attribute. Structures become JSON text, which every backend shows."""
    if isinstance(value, bool):
        return KeyValue(key=key, value=AnyValue(bool_value=value))
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return KeyValue(key=key, value=AnyValue(int_value=value))
    if isinstance(value, float):
        return KeyValue(key=key, value=AnyValue(double_value=value))
    return KeyValue(key=key, value=AnyValue(string_value=as_text(value)[:MAX_NAME_CHARS]))


def as_text(value: object) -> str:
    """A structure's JSON may be cut, but not to less than any attribute keeps."""
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value, order="sorted")[:MAX_CONTENT_BYTES].decode(errors="ignore")


def anything(tag: bytes, key: str) -> Encoder:
    return lambda value: fragments.field(tag, key_value(key, value).SerializeToString())


def content(tag: bytes, key: str) -> Encoder:
    encode = fragments.text_attribute(tag, key, MAX_CONTENT_BYTES)
    return lambda value: encode(
        as_text(value)[:MAX_CONTENT_BYTES].encode()[:MAX_CONTENT_BYTES].decode(errors="ignore")
    )


def encoders(tag: bytes, known: Metadata, free_text: dict[str, str]) -> Memo[str, Encoder]:
    """By the attribute's own key: metadata, free text, or else what the operator has allowed."""

    def encoder(key: str) -> Encoder:
        if key not in free_text:
            if key in known:
                return _metadata(tag, known[key])
            return anything(tag, mapping.ALLOWED_PREFIX + key)
        as_content = content(tag, CONTENT_KINDS[free_text[key]])
        if key not in known:
            return as_content
        as_code = _metadata(tag, known[key])
        return lambda value: (as_code if is_code(value) else as_content)(value)

    return Memo(encoder)


def _metadata(tag: bytes, known: Key) -> Encoder:
    key = known.exported_as
    match known.form:
        case "implied":
            return lambda value: b""
        case "id":
            return fragments.text_attribute(tag, key, MAX_NAME_CHARS)
        case "label" | "code":
            return Memo(fragments.text_attribute(tag, key, MAX_NAME_CHARS)).__getitem__
        case "count":
            return Memo(fragments.int_attribute(tag, key)).__getitem__
        case "number":
            return fragments.float_attribute(tag, key)
        case "flag":
            return Memo(anything(tag, key)).__getitem__
        case "codes":
            known_lists = Memo[tuple[str, ...], bytes](lambda codes: _texts(tag, key, list(codes)))
            return lambda codes: known_lists[tuple(codes)]
        case "paths":
            return lambda paths: _texts(tag, key, [".".join(map(str, path)) for path in paths])


def _texts(tag: bytes, key: str, texts: list[str]) -> bytes:
    values = ArrayValue(values=[AnyValue(string_value=text[:MAX_NAME_CHARS]) for text in texts])
    pair = KeyValue(key=key, value=AnyValue(array_value=values))
    return fragments.field(tag, pair.SerializeToString())
