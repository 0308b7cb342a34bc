"""Steps through encoded protobuf without building its messages."""

from collections.abc import Container, Iterator
from contextlib import suppress

_FIXED_SIZES = {1: 8, 5: 4}


def fields(message: bytes, position: int = 0) -> Iterator[tuple[int, int]]:
    """Each top-level field's number, and the position at which it ends."""
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 in (0, 2):
            value, position = _varint(message, position)
            position += value if tag & 7 else 0
        position += _FIXED_SIZES.get(tag & 7, 0)
        yield tag >> 3, position


def delimited_fields(message: bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each string, bytes or message between two positions."""
    while position < end:
        tag, position = _varint(message, position)
        if tag & 7 in (0, 2):
            value, position = _varint(message, position)
            if tag & 7:
                yield tag >> 3, position, position + value
                position += value
        position += _FIXED_SIZES.get(tag & 7, 0)


def count_fields(message: bytes) -> int:
    return sum(1 for _ in fields(message))


def cut_within(message: bytes, start: int, limit: int) -> int:
    """Where to cut between fields: within `limit` bytes of `start`, but after at least one."""
    if len(message) - start <= limit:
        return len(message)
    cut = start
    for _, end in fields(message, start):
        if end - start > limit and cut > start:
            break
        cut = end
    return cut


def end_of_whole_fields(message: bytes, numbers: Container[int]) -> int:
    """Where a message is cut short, or turns into something with other field numbers."""
    whole = 0
    with suppress(IndexError):
        for number, end in fields(message):
            if number not in numbers or end > len(message):
                break
            whole = end
    return whole


def in_pieces(message: bytes, limit: int) -> Iterator[bytes]:
    """Cut between fields, so that each piece can be parsed alone."""
    start = 0
    while start < len(message):
        end = cut_within(message, start, limit)
        yield message[start:end]
        start = end


def _varint(message: bytes, position: int) -> tuple[int, int]:
    if (value := message[position]) < 0x80:
        return value, position + 1
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            break
    return value, position
