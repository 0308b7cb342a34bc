"""Makes a host's values fit for the wire. A foreign object's `str` and `repr` are never called:
they may raise, block, or hold content.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from itertools import islice
from numbers import Number
from uuid import UUID

from runtrace.contract.content import CODE, free_text_in
from runtrace.contract.limits import MAX_CONTENT_BYTES, MAX_NAME_CHARS
from runtrace.v1 import runtrace_pb2 as pb

_SURROGATE = re.compile("[\ud800-\udfff]")
# Each level is three of the 100 levels of nesting that protobuf parses.
_MAX_DEPTH = 24
_NODE_CHARS = 8

STATUSES = {
    "completed": pb.STATUS_COMPLETED,
    "failed": pb.STATUS_FAILED,
    "cancelled": pb.STATUS_CANCELLED,
    "paused": pb.STATUS_PAUSED,
}


def text(value: object, limit: int = MAX_NAME_CHARS) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        cut = str.__getitem__(value, slice(limit))
        return cut if cut.isascii() else _SURROGATE.sub("\ufffd", cut)
    if value is None:
        return ""
    if type(value) in (bool, float, UUID) or (type(value) is int and value.bit_length() < 4096):
        return str(value)
    return f"<{type(value).__name__}>"


def count(value: object) -> int | None:
    try:
        number = int(value) if isinstance(value, Number) else -1  # type: ignore[call-overload]
    except Exception:
        return None
    return number if 0 <= number < 2**63 else None


def admitted(
    attributes: Mapping[str, object], content: Collection[str], annotation: str = ""
) -> Iterator[tuple[str, object]]:
    """The plugin's content gate, for the attributes that are known to hold free text."""
    free_text = free_text_in(annotation)
    for key, value in attributes.items():
        kind = free_text.get(key)
        is_code = kind == "pause.reason" and CODE.fullmatch(text(value))
        if value is not None and (not kind or kind in content or is_code):
            yield text(key), value


def fill(target: pb.Value, value: object, depth: int = 0, room: int = MAX_CONTENT_BYTES) -> int:
    """Copy a value, cut to a bounded size. Returns roughly how many more characters would fit."""
    if type(value) is str and len(value) < room and value.isascii():  # Most values.
        target.text = value
        room -= len(value)
    elif isinstance(value, bool):
        target.flag = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        target.integer = value
    elif isinstance(value, float):
        target.number = value
    elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
        target.map.SetInParent()
        for key, item in islice(value.items(), max(room, 0)):
            if room > 0:
                name = text(key)
                room = fill(
                    target.map.values[name], item, depth + 1, room - _NODE_CHARS - len(name)
                )
    elif isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        target.list.SetInParent()
        for item in value[: max(room, 0)]:
            if room > 0:
                room = fill(target.list.values.add(), item, depth + 1, room - _NODE_CHARS)
    elif value is not None:
        target.text = cut = text(value, max(room, 0))
        room -= len(cut)
    return room
