"""Encodes attribute values. A value of the wrong type raises TypeError or KeyError."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue

from runtrace.contract.limits import MAX_CONTENT_BYTES, MAX_NAME_CHARS
from runtrace.contract.metadata import Form
from runtrace.contract.model import Count
from runtrace_sidecar.translate import fragments
from runtrace_sidecar.translate.fragments import Memo

Encoder = Callable[[Any], bytes]

MAX_ITEMS = 128
_PLAIN_SEGMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def key_value(key: str, value: object) -> KeyValue:
    """Any value as an attribute. Structures become JSON text, which every backend shows."""
    if isinstance(value, bool):
        return KeyValue(key=key, value=AnyValue(bool_value=value))
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return KeyValue(key=key, value=AnyValue(int_value=value))
    if isinstance(value, float):
        return KeyValue(key=key, value=AnyValue(double_value=value))
    return KeyValue(key=key, value=AnyValue(string_value=_as_text(value)[:MAX_NAME_CHARS]))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()


def anything(tag: bytes, key: str) -> Encoder:
    return lambda value: fragments.field(tag, key_value(key, value).SerializeToString())


def content(tag: bytes, key: str) -> Encoder:
    encode = fragments.text_attribute(tag, key, MAX_CONTENT_BYTES)
    return lambda value: encode(
        _as_text(value).encode()[:MAX_CONTENT_BYTES].decode(errors="ignore")
    )


def metadata(tag: bytes, key: str, form: Form) -> Encoder:
    match form:
        case "implied":
            return lambda value: b""
        case "id":
            return fragments.text_attribute(tag, key, MAX_NAME_CHARS)
        case "label" | "code":
            return Memo(fragments.text_attribute(tag, key, MAX_NAME_CHARS)).__getitem__
        case "count":
            encode_int = fragments.int_attribute(tag, key)
            return Memo[Any, bytes](lambda value: encode_int(_count(value))).__getitem__
        case "number":
            encode = fragments.float_attribute(tag, key)
            return lambda value: encode(_number(value))
        case "flag":
            either = [anything(tag, key)(flag) for flag in (False, True)]
            return lambda value: either[_flag(value)]
        case "paths":
            return lambda value: fragments.field(tag, _paths(key, value).SerializeToString())


def as_count(value: object) -> int | None:
    try:
        return _count(value)
    except TypeError:
        return None


def _count(value: object) -> int:
    if type(value) is int and 0 <= value < 2**63:
        return value
    return _convert(value, Count)  # type: ignore[no-any-return]


def _number(value: object) -> float:
    return value if type(value) is float else _convert(value, float)


def _convert(value: object, kind: Any) -> Any:
    """As leniently as a record's own fields are read: 7.0 and "7" are 7."""
    try:
        return msgspec.convert(int(value) if type(value) is bool else value, kind, strict=False)
    except msgspec.ValidationError:
        raise TypeError from None


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError
    return value


def _paths(key: str, paths: object) -> KeyValue:
    """nom's issue paths. An object's keys may be data, so only identifier-like ones pass."""
    if not (isinstance(paths, list) and all(isinstance(path, list) for path in paths)):
        raise TypeError
    texts = [".".join(map(_segment, path))[:MAX_NAME_CHARS] for path in paths[:MAX_ITEMS]]
    values = ArrayValue(values=[AnyValue(string_value=text) for text in texts])
    return KeyValue(key=key, value=AnyValue(array_value=values))


def _segment(segment: object) -> str:
    plain = type(segment) is int or (type(segment) is str and _PLAIN_SEGMENT.fullmatch(segment))
    return str(segment) if plain else "*"
