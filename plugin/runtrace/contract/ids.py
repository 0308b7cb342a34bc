"""OTLP ids as pure functions of a record, so that correlation needs no buffer or shared state.

Changing anything here splits the trees that are in flight. Test vectors pin it.
"""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from xxhash import xxh3_64_digest

SAMPLED = 0x01

_TRACEPARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)


class TraceParent(NamedTuple):
    trace_id: bytes
    span_id: bytes
    flags: int

    def __str__(self) -> str:
        return f"00-{self.trace_id.hex()}-{self.span_id.hex()}-{self.flags:02x}"


def parse_traceparent(text: str | None) -> TraceParent | None:
    """Read a W3C `traceparent`. An invalid one gives None."""
    match = text and _TRACEPARENT.fullmatch(text.strip())
    if not match or (match[1] == "00" and match[5]):
        return None
    return TraceParent(bytes.fromhex(match[2]), bytes.fromhex(match[3]), int(match[4], 16))


def trace_id(root_run_id: str, continued: TraceParent | None = None) -> bytes:
    """An unsampled context is not continued: the backend would never get our parent."""
    if continued and continued.flags & SAMPLED:
        return continued.trace_id
    return sha256(root_run_id.encode()).digest()[:16]


# A span id is xxh3-64 over parts written as "<length in code points>:<text>", in UTF-8.


def run_span_id(run_id: str) -> bytes:
    return xxh3_64_digest(f"3:run{len(run_id)}:{run_id}".encode())


def slot_span_id(child_run_id: str) -> bytes:
    """The span that starts a child run. The child derives it without knowing that span."""
    return xxh3_64_digest(f"4:slot{len(child_run_id)}:{child_run_id}".encode())


def inner_span_ids(run_id: str, span_ids: Iterable[str]) -> list[bytes]:
    prefix = f"4:span{len(run_id)}:{run_id}"
    return [xxh3_64_digest(f"{prefix}{len(each)}:{each}".encode()) for each in span_ids]


def span_id(run_id: str, own_id: str) -> bytes:
    """The id of a place in a run: one of its spans, or the run itself if named by its own id."""
    return run_span_id(run_id) if own_id == run_id else inner_span_ids(run_id, [own_id])[0]
