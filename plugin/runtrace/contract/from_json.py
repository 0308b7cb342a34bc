"""Decodes the JSON form of runs into the model."""

import codecs
import io
import re
from datetime import datetime
from itertools import filterfalse
from typing import Annotated, Any

import msgspec

from runtrace.contract import value_counts
from runtrace.contract.limits import MAX_NAME_CHARS, MAX_REQUEST_RUNS
from runtrace.contract.model import JsonForm, Report, RunTrace
from runtrace.contract.refusals import (
    TOO_MANY_RUNS,
    TOO_MANY_VALUES,
    BadRecord,
    Malformed,
    TooLarge,
)

Encoded = bytes | msgspec.Raw

_Zoned = Annotated[datetime, msgspec.Meta(tz=True)]
# Lax, because tools that rewrite JSON turn 100 into 100.0.
_decode_run = msgspec.json.Decoder(RunTrace[_Zoned], strict=False).decode
_decode_embedded = msgspec.json.Decoder(RunTrace[int]).decode

# After an odd number of backslashes: a pair of surrogates or, captured, one alone.
_SURROGATE = re.compile(
    rb"\\(?<!\\\\)(?:\\\\)*+u(?:d[89ab]..\\ud[c-f]..|(d[89a-f][0-9a-f]{2}))", re.IGNORECASE
)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Identity(JsonForm):
    run_id: str = ""


def split_body(body: bytes, *, lines: bool) -> list[Encoded]:
    """Cut a request into records without looking inside them."""
    body = body.removeprefix(codecs.BOM_UTF8)
    if b"\\" in body:
        body = replace_unpaired_surrogates(body)
    if lines:
        return _split_lines(body)
    try:
        if body[:4096].lstrip().startswith(b"["):
            return _split_array(body)
        return [msgspec.json.decode(body, type=msgspec.Raw)]
    except _UNREADABLE as error:
        raise Malformed(f"the body does not parse: {_explain(error).message}") from None


def replace_unpaired_surrogates(body: bytes) -> bytes:
    mended = None
    for found in _SURROGATE.finditer(body):
        if found[1]:
            mended = mended or bytearray(body)
            mended[found.start(1) : found.end(1)] = b"fffd"
    return bytes(mended) if mended else body


def _split_array(body: bytes) -> list[Encoded]:
    if value_counts.json_has_too_many(body):
        raise TooLarge(TOO_MANY_VALUES)
    records: list[Encoded] = [*msgspec.json.decode(body, type=list[msgspec.Raw])]
    if len(records) > MAX_REQUEST_RUNS:
        raise TooLarge(TOO_MANY_RUNS)
    return records


def _split_lines(body: bytes) -> list[Encoded]:
    records: list[Encoded] = []
    for line in filterfalse(bytes.isspace, io.BytesIO(body)):
        if len(records) == MAX_REQUEST_RUNS:
            raise TooLarge(TOO_MANY_RUNS)
        records.append(line)
    return records


def decode_run(encoded: Encoded) -> RunTrace[int]:
    try:
        run: RunTrace[Any] = _decode_run(encoded)
    except _UNREADABLE as error:
        refusal = _explain(error)
        refusal.run_id = _run_id(encoded)[:MAX_NAME_CHARS]
        raise refusal from None
    # In place: a second tree of objects would double the cost of decoding.
    for timed in (run, *(run.spans or ())):
        timed.started_at = int(timed.started_at.timestamp() * 1e6 + 0.5) * 1000
        timed.ended_at = int(timed.ended_at.timestamp() * 1e6 + 0.5) * 1000
        for note in timed.annotations or ():
            note.timestamp = int(note.timestamp.timestamp() * 1e6 + 0.5) * 1000
    return run


def decode_embedded(encoded: bytes) -> RunTrace[int]:
    """The `json` field of a protobuf RunTrace, whose times are Unix nanoseconds already."""
    try:
        return _decode_embedded(encoded)
    except _UNREADABLE as error:
        raise _explain(error) from None


def decode_report(encoded: str) -> Report:
    try:
        return msgspec.json.decode(encoded, type=Report)
    except _UNREADABLE as error:
        raise Malformed(f"the RunTrace-Report header does not parse: {_explain(error)}") from None


def _run_id(encoded: Encoded) -> str:
    try:
        return msgspec.json.decode(encoded, type=_Identity).run_id
    except _UNREADABLE:
        return ""


def _explain(error: Exception) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord("", "nested too deeply")
    if isinstance(error, UnicodeDecodeError):
        return BadRecord("", "not valid UTF-8")
    message, located, path = str(error).rpartition(" - at `$")
    message, path = (message, path.strip(".`")) if located else (path, "")
    if missing := _MISSING.fullmatch(message):
        return BadRecord(f"{path}.{missing[1]}".lstrip("."), "is required")
    if message.startswith("Invalid enum value"):  # The one msgspec message that quotes a value.
        message = "must be completed, failed, cancelled or paused"
    elif "datetime" in message or "imestamp" in message:
        message = "must be an ISO 8601 time with a zone, such as 2027-01-02T09:30:00Z"
    return BadRecord(path, message)
