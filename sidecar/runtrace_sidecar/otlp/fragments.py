"""The only hand-encoded protobuf: the few OTLP fields that differ on every span.

Concatenated fields are a valid message in any order, so the rest of a span is encoded once by
the library and reused. A property test proves each function equal to the library.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from runtrace.contract.limits import MIB
from runtrace_sidecar.spans import TypedSpan

K = TypeVar("K")
V = TypeVar("V")

_ENTRY_BYTES = 200
MANY_NAMES = 4 * MIB
"""A `Memo` of this size holds some 10,000 names."""

SPAN_NAME = b"\x2a"
SPAN_ATTRIBUTE = b"\x4a"
SPAN_EVENT = b"\x5a"
EVENT_ATTRIBUTE = b"\x1a"


class Memo(dict[K, V], Generic[K, V]):
    """A cache whose hit is a plain dict lookup. It empties itself at about `max_bytes`."""

    def __init__(self, make: Callable[[K], V], max_bytes: int = 256 * 1024) -> None:
        self._make = make
        self._max_bytes = self._room = max_bytes

    def __missing__(self, key: K) -> V:
        value = self._make(key)
        # A value is mostly its key again, and a character may take four bytes in each.
        self._room -= _ENTRY_BYTES + 4 * _characters(key)
        if self._room < 0:
            self.clear()
            self._room = self._max_bytes
        else:
            self[key] = value
        return value


def _characters(key: object) -> int:
    if type(key) is tuple:
        return sum(map(len, filter(None, key)))
    return 0 if type(key) is int else len(str(key))


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


_lengths = Memo(varint)
_frames = Memo[int, bytes](lambda size: b"\x12" + varint(size))
_pack_two, _pack_three = struct.Struct("BB").pack, struct.Struct("BBB").pack
_pack_double = struct.Struct("<d").pack
_pack_child = struct.Struct("<20s8s2s8sBQBQ").pack
_pack_root = struct.Struct("<20s8sBQBQ").pack


def field(tag: bytes, payload: bytes) -> bytes:
    return b"".join((tag, _lengths[len(payload)], payload))


def text_attribute(tag: bytes, key: str, limit: int) -> Callable[[str], bytes]:
    """An encoder for one key's string values, cut to `limit` characters. Others raise."""
    keyed = field(b"\x0a", key.encode())

    def lead(size: int) -> bytes:
        whole = field(tag, keyed + field(b"\x12", field(b"\x0a", bytes(size))))
        return whole[: len(whole) - size]

    leads = Memo(lead)

    def encode(text: str) -> bytes:
        encoded = str.encode(text[:limit])
        return leads[len(encoded)] + encoded

    return encode


def int_attribute(tag: bytes, key: str) -> Callable[[int], bytes]:
    """An encoder for one key's counts. A number that is no count gives nothing."""
    keyed = field(b"\x0a", key.encode())

    def general(number: int) -> bytes:
        return field(tag, keyed + field(b"\x12", b"\x18" + varint(number)))

    # Token counts vary too much to cache, and nearly all take two or three bytes.
    two, three = general(1 << 7)[:-2], general(1 << 14)[:-3]
    small = Memo(general)

    def encode(number: int) -> bytes:
        if 1 << 7 <= number < 1 << 14:
            return two + _pack_two(number & 0x7F | 0x80, number >> 7)
        if 1 << 14 <= number < 1 << 21:
            return three + _pack_three(
                number & 0x7F | 0x80, number >> 7 & 0x7F | 0x80, number >> 14
            )
        return small[number] if 0 <= number < 1 << 63 else b""

    return encode


def float_attribute(tag: bytes, key: str) -> Callable[[float], bytes]:
    lead = field(tag, field(b"\x0a", key.encode()) + field(b"\x12", b"\x21" + bytes(8)))[:-8]
    return lambda number: lead + _pack_double(number)


def event(time: int, name: str, rest: bytes) -> bytes:
    return field(SPAN_EVENT, struct.pack("<BQ", 0x09, time) + field(b"\x12", name.encode()) + rest)


def spans(trace: bytes, typed: list[TypedSpan], bodies: list[bytes], shared: bytes) -> bytes:
    """Entries of `ScopeSpans.spans`: each span's ids and times, its body, and the shared fields."""
    pieces: list[bytes] = []
    lead = b"\x0a\x10" + trace + b"\x12\x08"
    size = 56 + len(shared)
    for span, body in zip(typed, bodies):  # noqa: B905
        start, end = span.started_at, span.ended_at
        if parent := span.parent_id:
            head = _pack_child(lead, span.span_id, b"\x22\x08", parent, 0x39, start, 0x41, end)
            pieces += (_frames[size + len(body)], head, body, shared)
        else:
            head = _pack_root(lead, span.span_id, 0x39, start, 0x41, end)
            pieces += (_frames[size - 10 + len(body)], head, body, shared)
    return b"".join(pieces)


def request(payloads: Iterable[tuple[bytes, bytes, bytes]]) -> bytes:
    """An ExportTraceServiceRequest, from an encoded resource, scope and spans for each entry."""
    pieces: list[bytes] = []
    for resource, scope, spans in payloads:
        scoped = field(b"\x0a", scope)
        head = field(b"\x0a", resource) + b"\x12" + varint(len(scoped) + len(spans)) + scoped
        pieces += (b"\x0a", varint(len(head) + len(spans)), head, spans)
    return b"".join(pieces)
