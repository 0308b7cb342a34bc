"""Counts the values in an encoded record without decoding it.

Decoded, a value takes up to a hundred times its encoded size, so the limit on bytes alone does not
bound memory. Counts are weighted by what a value takes: an object, an array or a message
counts as two, and the name of one of the format's own fields as nothing.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec.inspect
from google.protobuf.descriptor import Descriptor

from runtrace.contract import framing
from runtrace.contract.limits import MAX_VALUES, MIB
from runtrace.contract.model import RunTrace
from runtrace.v1 import runtrace_pb2 as pb

_CONTAINER = 2
_MAX_DEPTH = 100
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b",:{["))


def at_most_in_json(encoded: Any) -> int:
    """An upper bound, closer than the record's size and ten times quicker than counting."""
    return _CONTAINER * len(bytes(encoded).translate(None, _NOT_PUNCTUATION))


def json_has_too_many(body: bytes) -> bool:
    return all(count(body) > MAX_VALUES for count in (len, at_most_in_json, in_json))


def in_json(encoded: Any) -> int:
    # With the escapes gone, every quotation mark begins or ends a string.
    text = bytes(encoded).replace(b"\\\\", b"_").replace(b'\\"', b"_")
    count, is_in_string = 0, False
    for start in range(0, len(text), MIB):
        window = text[start : start + MIB]
        pieces = window.split(b'"')
        outside = b"".join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0
        count += outside.count(b",") + outside.count(b":")
        count += _CONTAINER * (outside.count(b"{") + outside.count(b"["))
        count -= len(_field_names().findall(window))
    return count


@functools.cache
def _field_names() -> re.Pattern[bytes]:
    def names(kind: Any) -> Iterator[str]:
        for field in getattr(kind, "fields", ()):
            yield field.encode_name
            yield from names(field.type)
        for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None)):
            yield from names(inner) if inner else ()

    every = dict.fromkeys(names(msgspec.inspect.type_info(RunTrace[int])))
    return re.compile(f'"(?:{"|".join(every)})":'.encode())


def in_protobuf(encoded: bytes) -> int:
    """It stops soon after the limit. Numbers are free here: they lie within their message."""
    count = 0
    stack = [(pb.RunTrace.DESCRIPTOR, framing.delimited_fields(encoded, 0, len(encoded)))]
    with suppress(IndexError):  # Cut short, which the parser will say.
        while stack and count <= MAX_VALUES and len(stack) <= _MAX_DEPTH:
            descriptor, fields = stack[-1]
            messages = _message_fields(descriptor)
            for number, start, end in fields:
                if inner := messages.get(number):
                    count += _CONTAINER
                    stack.append((inner, framing.delimited_fields(encoded, start, end)))
                    break
                is_json = len(stack) == 1 and number == pb.RunTrace.JSON_FIELD_NUMBER
                count += in_json(encoded[start:end]) if is_json else 1
                if count > MAX_VALUES:
                    break
            else:
                stack.pop()
    return count


@functools.cache
def _message_fields(descriptor: Descriptor) -> dict[int, Descriptor]:
    return {field.number: field.message_type for field in descriptor.fields if field.message_type}
