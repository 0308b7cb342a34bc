"""Steps through encoded protobuf without building its messages."""

from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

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


def count_fields(message: bytes) -> int:
    return sum(1 for _ in fields(message))


def has_more_than(count: int, message: bytes, number: int) -> bool:
    """Of a repeated field. Parsing to find out could take a hundred times the message's size."""
    with suppress(IndexError):  # Cut short, which the parser will say.
        seen = [found == number for found, _ in islice(fields(message), count + 1000)]
        return sum(seen) > count or len(seen) == count + 1000
    return False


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


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            break
    return value, position
