"""Cuts a file into records, in bounded memory: JSON Lines, arrays, or pretty-printed objects."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from runtrace.contract.limits import MAX_RUN_BYTES, MIB

_CHUNK = 256 * 1024
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # A BOM turns up mid-file where files were joined.


def _refuse_constant(name: str) -> None:
    raise FloatingPointError


# Numbers stay text: only the record's extent matters here.
_scan = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant).raw_decode


class Record(NamedTuple):
    """The record's JSON on one line or, if `problem` is set, nothing."""

    line: int
    text: str
    problem: str | None = None


class _Window:
    """The part of the file that is in memory, and our position in it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.text = ""
        self.at = 0
        self.line = 1
        self.column = 0

    def extend(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def place(self, position: int) -> tuple[int, int]:
        newline = self.text.rfind("\n", self.at, position)
        column = position - newline - 1 if newline >= 0 else self.column + position - self.at
        return self.line + self.text.count("\n", self.at, position), column

    def move_to(self, position: int) -> None:
        self.line, self.column = self.place(position)
        self.at = position

    def next_character(self) -> str:
        while True:
            self.move_to(_BETWEEN.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]

    def skip_record(self) -> None:
        """Go to the next line on which an object or array starts no deeper than the broken one."""
        depth = min(self.column, 64)
        opening = re.compile(rf"\n[ \t]{{0,{depth}}}(?=[\[{{])")
        while not (found := opening.search(self.text, self.at)):
            self.move_to(max(self.at, len(self.text) - depth - 1))
            if not self.extend():
                return self.move_to(len(self.text))
        return self.move_to(found.end())


def read_records(file: TextIO) -> Iterator[Record]:
    window = _Window(file)
    array_line = None
    while character := window.next_character():
        if character == ("]" if array_line else "["):
            array_line = None if array_line else window.line
            window.move_to(window.at + 1)
            continue
        record = _read_record(window)
        if not record.problem:
            yield record
            continue
        # Said, because what is skipped may be more than the one record.
        window.skip_record()
        resumed = f"line {window.line}" if window.next_character() else "the end"
        yield record._replace(problem=f"{record.problem}; skipped to {resumed}")
        if resumed == "the end":
            return
    if array_line:
        yield Record(window.line, "", f"cut short: the array from line {array_line} is not closed")


def _read_record(window: _Window) -> Record:
    line = window.line
    while True:
        if window.text[window.at] != "{":
            return Record(line, "", "not a JSON object in UTF-8")
        try:
            _, end = _scan(window.text, window.at)
        except FloatingPointError:
            return Record(line, "", "NaN and Infinity are not JSON; write null")
        except RecursionError:
            return Record(line, "", "nested too deeply")
        except json.JSONDecodeError as error:
            if window.text.find("\n", error.pos) < 0:  # It may only be cut off by the window.
                if len(window.text) - window.at > MAX_RUN_BYTES:
                    return Record(line, "", f"over the limit of {round(MAX_RUN_BYTES / MIB)} MiB")
                if window.extend():
                    continue
            return Record(line, "", _describe(window, error))
        text = window.text[window.at : end]
        window.move_to(end)
        return Record(line, text.replace("\n", " "))


def _describe(window: _Window, error: json.JSONDecodeError) -> str:
    if error.msg.startswith("Unterminated") or not window.text[error.pos :].strip():
        return "cut short: the file ends inside this record"
    line, column = window.place(error.pos)
    cause = error.msg.removesuffix(" at").lower()
    if window.text[error.pos] == "\n" or (line > window.line and column == 0):
        cause = "the record is cut short"
    return f"not valid JSON at line {line}, column {column + 1}: {cause}"
