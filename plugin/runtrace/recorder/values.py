"""Makes a host's values fit for the wire. A foreign object's `str` and `repr` are never called:
they may raise, block, or hold content.
"""

import re
from collections.abc import Collection, Mapping
from enum import Enum
from numbers import Number
from uuid import UUID

from runtrace.contract.content import CODE, free_text_in
from runtrace.contract.limits import MAX_CONTENT_BYTES, MAX_NAME_CHARS
from runtrace.contract.masking import Redact, masked
from runtrace.contract.model import Attributes
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.v1 import runtrace_pb2 as pb

_SURROGATE = re.compile("[\ud800-\udfff]")
# Each level is three of the 100 levels of nesting that protobuf parses.
_MAX_DEPTH = 24
_NODE_CHARS = 8
_MIN_INT, _MAX_INT = -(2**63), 2**63 - 1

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
    except Exception as error:
        reraise_if_hosts(error)
        return None
    return number if 0 <= number < 2**63 else None


def admitted(
    attributes: Mapping[str, object],
    content: Collection[str],
    redact: Redact | None,
    annotation: str = "",
) -> Attributes:
    """Bounded copies of those that pass the plugin's own content gate. None is absent."""
    free_text, passed = free_text_in(annotation), {}
    for key, value in attributes.items():
        if value is None:
            continue
        kind = free_text.get(key)
        is_barred = kind and kind not in content
        if is_barred and not (kind == "pause.reason" and CODE.fullmatch(text(value))):
            continue
        copy = masked(bounded(value), redact) if kind and not is_barred else bounded(value)
        passed[key if len(key) <= MAX_NAME_CHARS and key.isascii() else text(key)] = copy
    return passed


def bounded(value: object) -> object:
    """A copy in JSON's plain types, cut to a bounded size and depth."""
    if type(value) is str and len(value) <= MAX_CONTENT_BYTES and value.isascii():
        return value
    if (type(value) is int and _MIN_INT <= value <= _MAX_INT) or type(value) in (bool, float):
        return value
    return _Copier().copy(value, 0)


class _Copier:
    def __init__(self) -> None:
        self._room = MAX_CONTENT_BYTES
        """Roughly how many more characters fit."""

    def copy(self, value: object, depth: int) -> object:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and _MIN_INT <= (number := int.__int__(value)) <= _MAX_INT:
            return number
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            return self._copy_list(value, depth + 1)
        if not isinstance(value, str) and isinstance(value, Mapping) and depth < _MAX_DEPTH:
            return self._copy_map(value, depth + 1)
        cut = text(value, max(self._room, 0))
        self._room -= len(cut)
        return cut

    def _copy_list(self, items: Collection[object], depth: int) -> list[object]:
        copied = []
        for item in items:
            if self._room <= 0:
                break
            self._room -= _NODE_CHARS
            copied.append(self.copy(item, depth))
        return copied

    def _copy_map(self, items: Mapping[object, object], depth: int) -> dict[str, object]:
        copied = {}
        for key, item in items.items():
            if self._room <= 0:
                break
            name = text(key)
            self._room -= _NODE_CHARS + len(name)
            copied[name] = self.copy(item, depth)
        return copied


def fill(target: pb.Value, value: object) -> None:
    """Write a value that is `bounded`."""
    if type(value) is str:
        target.text = value
    elif type(value) is int:
        target.integer = value
    elif type(value) is bool:
        target.flag = value
    elif type(value) is float:
        target.number = value
    elif type(value) is dict:
        target.map.SetInParent()
        for key, item in value.items():
            fill(target.map.values[key], item)
    elif type(value) is list:
        target.list.SetInParent()
        for item in value:
            fill(target.list.values.add(), item)
