"""Queries on the journal. Each uses a connection of its own, so none holds up the writer."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from runtrace.contract.framing import cut_within
from runtrace.contract.limits import MIB
from runtrace_sidecar.journal import files
from runtrace_sidecar.journal.chunks import Payload, read_chunk
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.deliveries import (
    ENTRY_LENGTHS,
    IS_SET_ASIDE,
    SELECT_DELIVERIES,
    DeliveryRow,
)
from runtrace_sidecar.journal.open_runs import read_segment
from runtrace_sidecar.journal.pauses import IS_WAITING
from runtrace_sidecar.spans import Segment

MAX_TREE_BYTES = 16 * MIB
LARGE_TREE_BYTES = 4 * MIB
_FREELY = nullcontext()
FIRST_OPEN_SEQ = 2**61
"""Open runs are numbered from here, so that they come before all others in a list."""

FILTERS = {
    "service": "service = :service",
    "delivery": "delivery = :delivery",
    "kind": "kind = :kind",
    "name": "name = :name",
    "status": "status = :status",
    "session": "session_id = :session",
    "id": "(run_id = :id OR trace_id = lower(:id))",
}
_ENDED_COLUMNS = f"""r.seq, run_id, trace_id, service, kind, name, status, code, session_id,
    started_at, ended_at, d.state AS delivery, d.reason, {IS_WAITING}"""
_ENDED = f"""SELECT {_ENDED_COLUMNS} FROM runs r
    CROSS JOIN deliveries d ON d.id = (SELECT max(id) FROM deliveries WHERE id <= r.seq)"""
_ENDED_BY_DELIVERY = f"""SELECT {_ENDED_COLUMNS} FROM deliveries d NOT INDEXED
    CROSS JOIN runs r ON r.seq >= d.id AND r.seq < min(d.id + d.entries, :before)"""
# A run that was ended as lost stays so, even if its host comes back.
_STILL_OPEN = "open_runs WHERE run_id NOT IN (SELECT run_id FROM lost_runs)"
_OPEN = f"""SELECT {FIRST_OPEN_SEQ} + id AS seq, run_id, trace_id, service, kind, name, status, '',
    session_id, started_at, NULL, NULL AS delivery, '', status = 'paused', span_name,
    span_started_at FROM {_STILL_OPEN}"""


class StoredRun(NamedTuple):
    seq: int
    run_id: str
    trace_id: str
    service: str
    kind: str
    name: str
    status: str
    code: str
    session_id: str
    started_at: int
    ended_at: int | None
    delivery: str | None
    delivery_reason: str
    is_waiting: bool
    span_name: str | None = None
    """The span that an open run is in."""
    span_started_at: int | None = None


class StoredEntry(NamedTuple):
    run_id: str
    payload: Payload


class StoredTree(NamedTuple):
    run: StoredRun
    runs: list[StoredRun]
    entries: list[StoredEntry]
    open_parts: list[Segment]
    truncated: bool


class OpenAges(NamedTuple):
    """The running runs of one name. Times are Unix nanoseconds."""

    service: str
    name: str
    runs: int
    oldest_started_at: int
    oldest_span_started_at: int | None


class _Located(NamedTuple):
    seq: int
    run_id: str
    length: int
    ends_run: bool


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        with closing(files.open_for_reading(self._path)) as db:
            db.execute("BEGIN")
            yield db

    def runs(self, filters: Mapping[str, str], before: int, limit: int) -> list[StoredRun]:
        """Open runs and then the newest arrivals that match, of those numbered below `before`."""
        chosen = "".join(f" AND {FILTERS[name]}" for name in filters)
        queries = [f"{_OPEN} AND seq < :before {chosen} ORDER BY id DESC"]
        if filters.get("status") != "running":
            order = "ORDER BY d.id DESC, r.seq DESC"
            queries.append(f"{_ENDED_BY_DELIVERY} WHERE d.id < :before {chosen} {order}")
        found: list[StoredRun] = []
        with self._snapshot() as db:
            for query in queries:
                values = {**filters, "before": before, "limit": limit - len(found)}
                found += [StoredRun(*row) for row in db.execute(f"{query} LIMIT :limit", values)]
        return found

    def tree(
        self, run_id: str, if_large: AbstractContextManager[object] = _FREELY
    ) -> StoredTree | None:
        """A run, and every run of its trace with its spans. A trace id gives its first run.

        Large spans are read within `if_large`.
        """
        with self._snapshot() as db:
            named = _runs_where(db, "run_id = ?", run_id)
            # A scan: an index on trace ids would cost every write more than it saves here.
            runs = _runs_where(db, "trace_id = lower(?)", named[0].trace_id if named else run_id)
            if not runs:
                return None
            run = named[0] if named else min(runs, key=lambda each: each.started_at)
            located, truncated = _entries_that_fit(db, run, runs)
            is_large = sum(each.length for each in located) > LARGE_TREE_BYTES
            with if_large if is_large else _FREELY:
                entries = list(_with_spans(db, sorted(located)))
            shown = {each.run_id for each in located if each.ends_run}
            query = f"SELECT segment FROM {_STILL_OPEN} AND trace_id = ?"
            return StoredTree(
                run,
                [each for each in runs if each.run_id in shown or each.ended_at is None],
                entries,
                [read_segment(stored) for (stored,) in db.execute(query, (run.trace_id,))],
                truncated,
            )

    def open_ages(self) -> list[OpenAges]:
        """A span that only waits for a child run is left out: that run's own span says more."""
        query = f"""SELECT service, name, count(*), min(started_at), min(span_started_at)
            FILTER (WHERE span_id NOT IN (SELECT parent_span_id FROM open_runs))
            FROM {_STILL_OPEN} AND status = 'running' GROUP BY 1, 2 ORDER BY 4"""
        with self._snapshot() as db:
            return [OpenAges(*row) for row in db.execute(query)]

    def taken_in_part(self) -> int:
        """How many failed runs only `retry --all` sends again."""
        query = """SELECT total(runs) FROM deliveries
            WHERE state = 'failed' AND reason = 'backend_partial'"""
        with self._snapshot() as db:
            return int(db.execute(query).fetchone()[0])

    def oldest_pending(self) -> float | None:
        """When the oldest unconfirmed span arrived, in Unix seconds."""
        query = f"""SELECT min(received_at) FROM deliveries WHERE id IN (
            (SELECT min(id) FROM deliveries WHERE state = 'pending' AND reason = ''),
            (SELECT min(id) FROM deliveries WHERE {IS_SET_ASIDE}))"""
        with self._snapshot() as db:
            [(received_at,)] = db.execute(query)
        return float(received_at) if received_at else None

    def set_aside(self) -> Amount:
        query = f"SELECT total(runs), total(spans) FROM deliveries WHERE {IS_SET_ASIDE}"
        with self._snapshot() as db:
            return Amount(*map(int, db.execute(query).fetchone()))


def _runs_where(db: sqlite3.Connection, condition: str, value: str) -> list[StoredRun]:
    queries = (f"{_ENDED} WHERE {condition} ORDER BY r.seq", f"{_OPEN} AND {condition}")
    return [StoredRun(*row) for query in queries for row in db.execute(query, (value,))]


def _entries_that_fit(
    db: sqlite3.Connection, run: StoredRun, runs: list[StoredRun]
) -> tuple[list[_Located], bool]:
    """The run's own ending and then the newest others, and whether any were left out."""
    endings = "SELECT seq, run_id, length, TRUE FROM runs WHERE seq = ?"
    parts = "SELECT seq, run_id, length, FALSE FROM parts WHERE trace_id = ?"
    entries = [_Located(*row) for each in runs for row in db.execute(endings, (each.seq,))]
    entries += map(_Located._make, db.execute(parts, (run.trace_id,)))
    entries.sort(key=lambda each: (each.seq == run.seq, each.seq), reverse=True)
    room = MAX_TREE_BYTES
    for count, each in enumerate(entries):
        if (room := room - each.length) < 0 and count:
            return entries[:count], True
    return entries, room < 0


def _with_spans(db: sqlite3.Connection, in_order: list[_Located]) -> Iterator[StoredEntry]:
    starts: dict[int, int] = {}
    for entry in in_order:
        if entry.seq not in starts:
            query = f"{SELECT_DELIVERIES} WHERE id <= ? ORDER BY id DESC LIMIT 1"
            delivery = DeliveryRow(*db.execute(query, (entry.seq,)).fetchone())
            payload, start = read_chunk(db, delivery.chunk), delivery.start
            end = delivery.id + delivery.entries
            for seq, length, _ in db.execute(ENTRY_LENGTHS, (delivery.id, end)):
                starts[seq], start = start, start + length
        start = starts[entry.seq]
        length = min(entry.length, cut_within(payload.spans, start, MAX_TREE_BYTES) - start)
        yield StoredEntry(entry.run_id, payload.cut(start, length))
