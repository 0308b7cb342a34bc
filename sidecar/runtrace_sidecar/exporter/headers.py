"""The headers that go to the backend: from the standard variable, and from --headers-file."""

import re
from pathlib import Path
from urllib.parse import unquote

from runtrace.contract.logs import ThrottledLog
from runtrace_sidecar.errors import UserError

Headers = dict[str, str]
"""A value holds one character for each of its bytes."""

_NAME = re.compile(r"[a-z0-9_.-]+")
_AS_IN_HTTP = re.compile(r"([^=:]+):(.*)")


def parse_variable(text: str, source: str, *, binary: bool) -> Headers:
    """`name=value,name=value`, percent-encoded. With `binary`, `-bin` names take any bytes."""
    # Not the SDK's parser: it logs an entry that it cannot read, secret and all.
    headers = {}
    for number, entry in enumerate(filter(str.strip, text.split(",")), 1):
        name, equals, value = entry.partition("=")
        name, value = name.strip().lower(), unquote(value.strip(), "latin-1")
        is_binary = binary and name.endswith("-bin") and entry.isascii()
        if not (equals and _NAME.fullmatch(name) and (is_binary or _is_plain(value.strip()))):
            raise UserError(f"entry {number} of {source} must be name=value, in printable ASCII")
        headers[name] = value if is_binary else value.strip()
    return headers


def _is_plain(value: str) -> bool:
    return value.isascii() and value.isprintable()


class HeadersFile:
    """Lines of `Name: value`, or in the variable's form. Raises UserError if it is not that."""

    def __init__(self, path: Path, *, binary: bool) -> None:
        self._path = path
        self._binary = binary
        self._log = ThrottledLog()
        self._last_good = self._read()

    def current(self) -> Headers:
        """Read each time, which costs less than a request. A bad edit leaves the last good ones."""
        try:
            self._last_good = self._read() or self._last_good
        except UserError as error:
            self._log.warn("file", f"{error}; its last good headers stay in use")
        return self._last_good

    def _read(self) -> Headers:
        try:
            text = self._path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise UserError(f"cannot read --headers-file {self._path}: {error.strerror}") from None
        headers = {}
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            source = f"line {number} of --headers-file"
            if line.startswith("#"):
                continue
            if found := _AS_IN_HTTP.fullmatch(line):
                name, value = found[1].strip().lower(), found[2].strip()
                if not (_NAME.fullmatch(name) and _is_plain(value)):
                    raise UserError(f"{source} must be Name: value, in printable ASCII")
                headers[name] = value
            else:
                headers |= parse_variable(line, source, binary=self._binary)
        return headers
