"""Delivery state: what is pending, and what became of the rest.

Invariant: received + retried = exported + failed at stage `sidecar` + pending, for runs and for
spans, in every commit and in everything that the ledger publishes.
"""

import sqlite3
import threading
from collections.abc import Container, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from runtrace.contract import framing
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import LossKind, Unavailable
from runtrace_sidecar.journal.chunks import Damaged, Payload, read_chunk
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.database import Database, Statement
from runtrace_sidecar.journal.schema import State


class DeliveryRow(NamedTuple):
    """A row of `deliveries`."""

    id: int
    entries: int
    chunk: int
    start: int
    length: int
    runs: int
    spans: int
    size: int
    service: str
    received_at: float
    state: State
    reason: str = ""

    @property
    def amount(self) -> Amount:
        return Amount(self.runs, self.spans, self.size)


SELECT_DELIVERIES = f"SELECT {', '.join(DeliveryRow._fields)} FROM deliveries"
IS_SET_ASIDE = "state = 'pending' AND reason = 'set_aside'"
_MAX_ROWS = 1000
_REPLACE = f"REPLACE INTO deliveries VALUES ({', '.join('?' * len(DeliveryRow._fields))})"
ENTRY_LENGTHS = """SELECT seq, length, TRUE FROM runs WHERE seq >= ?1 AND seq < ?2
    UNION ALL SELECT seq, length, FALSE FROM parts WHERE seq >= ?1 AND seq < ?2 ORDER BY seq"""
"""Of a range of entries: each one's number and length, and whether it is a run."""


def insert_delivery(db: sqlite3.Connection, row: DeliveryRow) -> None:
    db.execute(_REPLACE, row)


class Delivery(NamedTuple):
    row: DeliveryRow
    payload: Payload


class Untried(NamedTuple):
    rows: list[DeliveryRow]
    is_full: bool


def _current(db: sqlite3.Connection, row: DeliveryRow) -> DeliveryRow:
    """Eviction may have moved it to a chunk of its own since it was read."""
    return DeliveryRow(*db.execute(f"{SELECT_DELIVERIES} WHERE id = ?", (row.id,)).fetchone())


def _read_spans(db: sqlite3.Connection, row: DeliveryRow) -> Payload:
    return read_chunk(db, row.chunk).cut(row.start, row.length)


class Deliveries:
    def __init__(self, database: Database) -> None:
        self.has_work = threading.Event()
        self._database = database
        self._log = ThrottledLog()

    def untried(self, max_bytes: int, held: Container[int], *, newest: bool = False) -> Untried:
        """The oldest (or newest) pending ones that fit, at least one, but for those set aside."""
        found: list[DeliveryRow] = []
        query = f"{SELECT_DELIVERIES} WHERE state = 'pending' AND reason = ''"
        with (
            self._database.reading() as db,
            closing(db.execute(f"{query} ORDER BY id {'DESC' if newest else ''}")) as rows,
        ):
            for row in map(DeliveryRow._make, rows):
                if row.id in held or row.id in self._database.unsaved:
                    continue
                if found and (row.length > max_bytes or len(found) == _MAX_ROWS):
                    return Untried(found, is_full=True)
                found.append(row)
                max_bytes -= row.length
        return Untried(found, is_full=max_bytes <= 0)

    def next_set_aside(self, after: int, held: Container[int]) -> DeliveryRow | None:
        query = f"{SELECT_DELIVERIES} WHERE {IS_SET_ASIDE} AND id > ? ORDER BY id"
        with self._database.reading() as db, closing(db.execute(query, (after,))) as rows:
            for row in map(DeliveryRow._make, rows):
                if row.id not in held and row.id not in self._database.unsaved:
                    return row
        return None

    def load(self, rows: list[DeliveryRow]) -> list[Delivery]:
        """Those whose spans can be read. The others fail."""
        found = []
        with self._database.reading() as db:
            for row in rows:
                try:
                    found.append(Delivery(row, _read_spans(db, _current(db, row))))
                except Damaged as error:
                    self.settle([row], "damaged")
                    self._log.warn("damaged", f"{row.runs} run(s) failed: {error}; check the disk")
        return found

    def set_aside(self, row: DeliveryRow) -> None:
        with self._database.counting(fsync=False):
            self._database.unsaved[row.id] = Statement(
                "UPDATE deliveries SET reason = 'set_aside' WHERE id = ?", (row.id,)
            )

    def settle(self, rows: Iterable[DeliveryRow], failure: str | None = None) -> None:
        """Record the backend's last word: success, or the reason of a failure."""
        state: State = "failed" if failure else "exported"
        # A success needs no fsync: if the power fails, the runs are sent once more.
        with self._database.counting(fsync=bool(failure)) as ledger:
            for row in rows:
                self._database.unsaved[row.id] = Statement(
                    "UPDATE deliveries SET state = ?, reason = ? WHERE id = ?",
                    (state, failure or "", row.id),
                )
                ledger.move(row.amount, "pending", state)
                if failure:
                    ledger.lose(LossKind("failed", "sidecar", failure), row.service, row.amount)
                else:
                    ledger.count("exported", row.amount)

    def split(self, whole: DeliveryRow) -> tuple[DeliveryRow, DeliveryRow]:
        """Halve a pending delivery of two or more entries, so that they can fare differently."""
        half = whole.entries // 2
        with self._database.transaction(fsync=False):
            db = self._database.connection
            row = _current(db, whole)
            entries = db.execute(ENTRY_LENGTHS, (row.id, row.id + half)).fetchall()
            cut = sum(length for _, length, _ in entries)
            head = row._replace(
                entries=half,
                length=cut,
                runs=sum(is_run for _, _, is_run in entries),
                spans=framing.count_fields(_read_spans(db, row).spans[:cut]),
                size=row.size * cut // row.length,
            )
            tail = row._replace(
                id=row.id + half,
                entries=row.entries - half,
                start=row.start + cut,
                length=row.length - cut,
                runs=row.runs - head.runs,
                spans=row.spans - head.spans,
                size=row.size - head.size,
            )
            insert_delivery(db, head)
            insert_delivery(db, tail)
        return head, tail

    def retry(self, *, everything: bool) -> int:
        """Queue failed runs again; with `everything`, also partly taken and local ones."""
        if everything:
            return self._requeue("state IN ('failed', 'local')")
        return self._requeue("state = 'failed' AND reason != 'backend_partial'")

    def retry_unjudged(self) -> None:
        """Queue, once, the runs that an earlier release failed for the backend's own state."""
        with suppress(Unavailable), self._database.reading() as db:
            if db.execute("SELECT 1 FROM unjudged LIMIT 1").fetchall():
                self._requeue("state = 'failed' AND id IN unjudged")

    def _requeue(self, chosen: str) -> int:
        retried = 0
        with self._database.transaction() as ledger:
            db = self._database.connection
            for state, *sums in db.execute(
                "SELECT state, sum(runs), sum(spans), sum(size) FROM deliveries"
                f" WHERE {chosen} GROUP BY state"
            ):
                amount = Amount(*sums)
                ledger.move(amount, state, "pending")
                ledger.count("retried", amount)
                retried += amount.runs
            db.execute(f"UPDATE deliveries SET state = 'pending', reason = '' WHERE {chosen}")
            db.execute("DELETE FROM unjudged")
        self.has_work.set()
        return retried
