"""Queries on the journal. Each uses a connection of its own, so none holds up the writer."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from runtrace.contract.limits import MIB
from runtrace_sidecar.journal import schema
from runtrace_sidecar.journal.schema import Payload

MAX_TREE_BYTES = 16 * MIB

FILTERS = {
    "service": "b.service = :service",
    "delivery": "b.state = :delivery",
    "kind": "r.kind = :kind",
    "name": "r.name = :name",
    "status": "r.status = :status",
    "session": "r.session_id = :session",
    "id": "(r.run_id = :id OR r.trace_id = lower(:id))",
}
_COLUMNS = """r.seq, r.run_id, r.trace_id, b.service, r.kind, r.name, r.status, r.code,
    r.session_id, r.started_at, r.ended_at, b.state, b.reason, b.id, r.length"""
_WITH_BATCH = f"""SELECT {_COLUMNS} FROM runs r
    CROSS JOIN batches b ON b.id = (SELECT max(id) FROM batches WHERE id <= r.seq)"""
_BY_BATCH = f"""SELECT {_COLUMNS} FROM batches b
    CROSS JOIN runs r ON r.seq >= b.id AND r.seq < min(b.id + b.runs, :before)"""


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
    ended_at: int
    delivery: str
    delivery_reason: str
    batch: int
    length: int


class StoredTree(NamedTuple):
    run: StoredRun
    members: list[tuple[StoredRun, Payload]]
    truncated: bool


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        with closing(schema.open_for_reading(self._path)) as db:
            db.execute("BEGIN")
            yield db

    def runs(self, filters: Mapping[str, str], before: int, limit: int) -> list[StoredRun]:
        """The newest arrivals that match, of those numbered below `before`."""
        where = " AND ".join(["b.id < :before", *(FILTERS[name] for name in filters)])
        with self._snapshot() as db:
            rows = db.execute(
                f"{_BY_BATCH} WHERE {where} ORDER BY b.id DESC, r.seq DESC LIMIT :limit",
                {**filters, "before": before, "limit": limit},
            )
            return [StoredRun(*row) for row in rows]

    def tree(self, run_id: str) -> StoredTree | None:
        """A run, and every run of its trace with its spans. A trace id gives its first run."""
        with self._snapshot() as db:
            row = db.execute(f"{_WITH_BATCH} WHERE r.run_id = ?", (run_id,)).fetchone()
            first = f"{_WITH_BATCH} WHERE r.trace_id = lower(?) ORDER BY r.started_at LIMIT 1"
            if not (row := row or db.execute(first, (run_id,)).fetchone()):
                return None
            run = StoredRun(*row)
            # A scan: an index on trace ids would cost every write more than it saves here.
            rows = db.execute(
                f"{_WITH_BATCH} WHERE r.trace_id = ? AND r.seq != ? ORDER BY r.seq DESC",
                (run.trace_id, run.seq),
            )
            members, room = [run], MAX_TREE_BYTES - run.length
            for other in map(StoredRun._make, rows):
                if (room := room - other.length) < 0:
                    return StoredTree(run, _with_spans(db, members), truncated=True)
                members.append(other)
            return StoredTree(run, _with_spans(db, members), truncated=False)

    def taken_in_part(self) -> int:
        """How many failed runs only `retry --all` sends again."""
        query = (
            "SELECT total(runs) FROM batches WHERE state = 'failed' AND reason = 'backend_partial'"
        )
        with self._snapshot() as db:
            return int(db.execute(query).fetchone()[0])

    def oldest_pending(self) -> float | None:
        """When the oldest unconfirmed run arrived, in Unix seconds."""
        with self._snapshot() as db:
            row = db.execute(
                "SELECT received_at FROM batches WHERE state = 'pending' ORDER BY id LIMIT 1"
            ).fetchone()
        return row[0] if row else None


def _with_spans(db: sqlite3.Connection, runs: list[StoredRun]) -> list[tuple[StoredRun, Payload]]:
    members = []
    loaded = None
    for run in sorted(runs):
        if run.batch != loaded:
            loaded = run.batch
            [(count, *packed)] = db.execute(
                "SELECT runs, resource, scope, spans FROM batches JOIN payloads USING (id)"
                " WHERE id = ?",
                (loaded,),
            )
            resource, scope, spans = Payload.unpack(tuple(packed))
            lengths = db.execute(
                "SELECT length FROM runs WHERE seq >= ? ORDER BY seq LIMIT ?", (loaded, count)
            )
            starts = list(accumulate((length for (length,) in lengths), initial=0))
        start = starts[run.seq - run.batch]
        members.append((run, Payload(resource, scope, spans[start : start + run.length])))
    return members
