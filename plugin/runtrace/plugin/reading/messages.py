"""Messages in the shape that the GenAI conventions give them. Build them only if wanted."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from itertools import islice
from typing import Any

from runtrace.contract.limits import MAX_CONTENT_BYTES
from runtrace.recorder.spans import Span

Part = dict[str, Any]
Message = dict[str, Any]

_MAX_DEPTH = 12
_MAX_ITEMS = 1000
_CONVERSATION_CHARS = MAX_CONTENT_BYTES // 2  # The recorder counts each node as well as its text.


def message(role: str, parts: Iterable[Part], finish_reason: str | None = None) -> Message:
    reason = {"finish_reason": finish_reason} if finish_reason else {}
    return {"role": role, **reason, "parts": list(parts)}  # What is too long is cut from the end.


def text(content: object) -> Part:
    return {"type": "text", "content": content}


def reasoning(content: object) -> Part:
    return {"type": "reasoning", "content": content}


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Part:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": parsed(arguments)}


def tool_result(call_id: str | None, response: object) -> Part:
    return {"type": "tool_call_response", "id": call_id, "response": plain(response)}


def other(kind: object) -> Part:
    """An image, a file or a provider's own kind of part. Its data is left out."""
    return {"type": kind}


def parsed(arguments: object) -> object:
    """A tool's arguments, which a model gives as JSON text that need not be valid."""
    if not isinstance(arguments, str):
        return plain(arguments)
    try:
        return json.loads(arguments)
    except (json.JSONDecodeError, RecursionError):
        return arguments


def plain(value: Any) -> Any:
    """With the fields of models and dataclasses as mappings. The recorder names other objects."""
    room = MAX_CONTENT_BYTES // 8

    def convert(item: Any, depth: int) -> Any:
        nonlocal room
        room -= 1
        if isinstance(item, str) or depth == _MAX_DEPTH or room < 0:
            return item if isinstance(item, str | int | float) else None
        if isinstance(item, date | time | Decimal):
            return str(item)
        if isinstance(item, list | tuple | set | frozenset):
            return [convert(each, depth + 1) for each in islice(item, _MAX_ITEMS)]
        if (fields := _fields(item)) is None:
            return item
        return {key: convert(each, depth + 1) for key, each in islice(fields.items(), _MAX_ITEMS)}

    return convert(value, 0)


def _fields(item: Any) -> Mapping[Any, Any] | None:
    """Without those that their class keeps out of its `repr`, which is how secrets are marked."""
    if isinstance(item, Mapping):
        return item
    if dataclasses.is_dataclass(type(item)):
        names = [field.name for field in dataclasses.fields(item) if field.repr]
    elif isinstance(known := getattr(type(item), "model_fields", None), dict):  # Pydantic's.
        names = [name for name, field in known.items() if field.repr and not field.exclude]
    else:
        return None
    return {name: getattr(item, name, None) for name in names}


def note_prompt(call: Span, messages: list[Message]) -> None:
    """A conversation that is too long loses its oldest turns, but not its instructions."""
    instructions = messages[:1] if messages and messages[0]["role"] == "system" else []
    room = _CONVERSATION_CHARS - _size(instructions)
    latest: list[Message] = []
    for each in reversed(messages[len(instructions) :]):
        room -= _size(each)
        if room < 0 and latest:
            break
        latest.append(each)
    call.content("model.input", instructions + latest[::-1])


def _size(value: object) -> int:
    return len(json.dumps(value, default=lambda _: "", ensure_ascii=False, skipkeys=True))


def last_said(messages: list[Message], role: str) -> list[Message] | None:
    """The text of the last message of `role`, as a run's input or output."""
    for each in reversed(messages):
        said = [part for part in each["parts"] if part["type"] == "text"]
        if each["role"] == role and said:
            return [each | {"parts": said}]
    return None


def answer(output: object) -> object:
    """A run's output, which need not be text."""
    return [message("assistant", [text(output)])] if isinstance(output, str) else plain(output)
