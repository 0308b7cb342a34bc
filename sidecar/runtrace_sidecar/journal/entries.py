"""Encoded segments on their way into the journal, and the index rows that find them again."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from runtrace.contract.limits import BATCH_BYTES, MAX_FIELD_CHARS
from runtrace_sidecar.journal import budget
from runtrace_sidecar.journal.chunks import Chunk, Payload
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.spans import Segment


class RunRow(Struct, gc=False):
    """A row of `runs`, without `seq`. An absent text is "", which sqlite3 binds faster."""

    run_id: str
    started_at: int
    ended_at: int
    status: str
    trace_id: str
    kind: str
    name: str
    code: str
    session_id: str
    length: int

    @property
    def size(self) -> int:
        text = f"{self.kind}{self.name}{self.code}{self.session_id}"
        return budget.ROW_OVERHEAD + 2 * len(self.run_id) + len(text.encode())


class PartRow(Struct, gc=False):
    """A row of `parts`, without `seq`."""

    run_id: str
    number: int
    trace_id: str
    length: int

    @property
    def size(self) -> int:
        return budget.ROW_OVERHEAD + 2 * (len(self.run_id) + len(self.trace_id))


class Entry(Struct, gc=False):
    row: RunRow | PartRow
    spans: bytes
    span_count: int
    pause_names: list[str] | None = None


def index_row(segment: Segment, length: int) -> RunRow | PartRow:
    run, own = segment.run, segment.run.span
    if segment.part and not segment.ends_run:
        return PartRow(run.run_id, segment.part.number, run.trace_id.hex(), length)
    return RunRow(
        run.run_id,
        own.started_at,
        own.ended_at,
        own.status,
        run.trace_id.hex(),
        (own.kind or "")[:MAX_FIELD_CHARS],
        (own.name or "")[:MAX_FIELD_CHARS],
        (own.code or "")[:MAX_FIELD_CHARS],
        (run.session_id or "")[:MAX_FIELD_CHARS],
        length,
    )


class NewChunk(NamedTuple):
    service: str
    entries: list[Entry]
    chunk: Chunk
    length: int
    amount: Amount


def pack(service: str, resource: bytes, scope: bytes, entries: list[Entry]) -> Iterator[NewChunk]:
    for some in _batches(entries):
        spans = b"".join([entry.spans for entry in some])
        chunk = Chunk.of(Payload(resource, scope, spans))
        amount = Amount(
            sum([type(entry.row) is RunRow for entry in some]),
            sum([entry.span_count for entry in some]),
            budget.room_for_blob(chunk.size) + sum([entry.row.size for entry in some]),
        )
        yield NewChunk(service, some, chunk, len(spans), amount)


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = size = 0
    for index, entry in enumerate(entries):
        if size and size + len(entry.spans) > BATCH_BYTES:
            yield entries[start:index]
            start, size = index, 0
        size += len(entry.spans)
    if entries:
        yield entries[start:]
