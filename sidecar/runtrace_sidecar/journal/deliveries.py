"""Delivery state: what is pending, and what became of the rest.

Invariant: received + retried = exported + failed at stage `sidecar` + pending, for runs and for
spans, in every commit and in everything that the ledger publishes.
"""

import sqlite3
import threading
from collections.abc import Iterable
from typing import NamedTuple

from runtrace.contract import framing
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import LossKind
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
_REPLACE = f"REPLACE INTO deliveries VALUES ({', '.join('?' * len(DeliveryRow._fields))})"
ENTRY_LENGTHS = """SELECT seq, length, TRUE FROM runs WHERE seq >= ?1 AND seq < ?2
    UNION ALL SELECT seq, length, FALSE FROM parts WHERE seq >= ?1 AND seq < ?2 ORDER BY seq"""
"""Of a range of entries: each one's number and length, and whether it is a run."""


def insert_delivery(db: sqlite3.Connection, row: DeliveryRow) -> None:
    db.execute(_REPLACE, row)


class Delivery(NamedTuple):
    row: DeliveryRow
    payload: Payload


class Deliveries:
    def __init__(self, database: Database) -> None:
        self.has_work = threading.Event()
        self._database = database
        self._log = ThrottledLog()

    def pending(self, max_bytes: int, *, newest: bool = False) -> list[Delivery]:
        """The oldest (or newest) that are unconfirmed and fit in `max_bytes`, at least one."""
        found: list[Delivery] = []
        damaged: list[DeliveryRow] = []
        order = "id DESC" if newest else "id"
        with self._database.reading() as db:
            rows = db.execute(f"{SELECT_DELIVERIES} WHERE state = 'pending' ORDER BY {order}")
            for row in map(DeliveryRow._make, rows):
                if row.id in self._database.unsaved:
                    continue
                if (max_bytes := max_bytes - row.length) < 0 and found:
                    break
                try:
                    found.append(
                        Delivery(row, read_chunk(db, row.chunk).cut(row.start, row.length))
                    )
                except Damaged as error:
                    damaged.append(row)
                    self._log.warn("damaged", f"{row.runs} run(s) failed: {error}; check the disk")
            rows.close()
            if damaged:
                self.settle(damaged, "damaged")
        return found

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

    def split(self, delivery: Delivery) -> tuple[Delivery, Delivery]:
        """Halve a pending delivery of two or more entries, so that they can fare differently."""
        whole, payload = delivery
        half = whole.entries // 2
        with self._database.transaction(fsync=False):
            db = self._database.connection
            # Read again, since eviction may have moved it to a chunk of its own.
            [row] = map(
                DeliveryRow._make, db.execute(f"{SELECT_DELIVERIES} WHERE id = ?", (whole.id,))
            )
            entries = db.execute(ENTRY_LENGTHS, (row.id, row.id + half)).fetchall()
            cut = sum(length for _, length, _ in entries)
            head = row._replace(
                entries=half,
                length=cut,
                runs=sum(is_run for _, _, is_run in entries),
                spans=framing.count_fields(payload.spans[:cut]),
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
        return Delivery(head, payload.cut(0, cut)), Delivery(tail, payload.cut(cut, tail.length))

    def retry(self, *, everything: bool) -> int:
        """Queue failed runs again; with `everything`, also partly taken and local ones."""
        chosen = (
            "state IN ('failed', 'local')"
            if everything
            else "state = 'failed' AND reason != 'backend_partial'"
        )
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
        self.has_work.set()
        return retried
