"""Keeps the journal within its budget.

Delivered history goes first, then failed runs, which is counted. Pending runs never do.
"""

import shutil
from contextlib import suppress

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import LossKind, Unavailable
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.chunks import Chunk, Damaged, read_chunk, write_chunk
from runtrace_sidecar.journal.database import Database
from runtrace_sidecar.journal.deliveries import SELECT_DELIVERIES, DeliveryRow, insert_delivery
from runtrace_sidecar.journal.schema import PAGE_SIZE, State

_EVICTED = LossKind("evicted", "sidecar", "disk_full")
_DELIVERED: tuple[State, ...] = ("exported", "local")


class Eviction:
    def __init__(self, database: Database, budget: Budget) -> None:
        self._database = database
        self._db = database.connection
        self._budget = budget
        self._log = ThrottledLog()

    def make_room(self, size: int) -> None:
        """Call inside a transaction. Raises Unavailable if there is none to be made."""
        budget, database = self._budget, self._database
        goal = budget.capacity - size
        # Checked first, so that nothing is evicted for a request that is refused anyway.
        if database.ledger.published.held("pending").size > goal or not self.evict(goal):
            self._log.warn(
                "full",
                "the journal is full of runs that the backend has not confirmed. New runs are "
                "refused and clients keep them; restore the backend or raise --max-disk",
            )
            raise Unavailable("the journal is full")
        # On a disk with less room than --max-disk, history must not be what fills it up.
        free = shutil.disk_usage(database.path).free
        if free < budget.max_disk:
            budget = Budget(min(free + database.file_bytes(), budget.max_disk))
            self.evict(budget.capacity - size, keep_failed=True)
        database.max_log_bytes = 2 * budget.checkpoint

    def evict(self, goal: int, *, keep_failed: bool = False) -> bool:
        """Delete the oldest until at most `goal` bytes are used."""
        while self.used_bytes() > goal:
            victim = self._oldest(*_DELIVERED)
            if not (victim or keep_failed):
                victim = self._oldest("failed")
            if not victim:
                return False
            self._evict_chunk(victim)
        return True

    def used_bytes(self) -> int:
        [(pages,)] = self._db.execute("PRAGMA page_count")
        [(free,)] = self._db.execute("PRAGMA freelist_count")
        return int(pages - free) * PAGE_SIZE

    def _oldest(self, *states: State) -> DeliveryRow | None:
        # Only with the reason too does the index give them in order.
        reason = "TRUE" if "failed" in states else "reason = ''"
        query = f"{SELECT_DELIVERIES} WHERE state = ? AND {reason} ORDER BY id LIMIT 1"
        firsts = (self._db.execute(query, (state,)).fetchone() for state in states)
        return min(map(DeliveryRow._make, filter(None, firsts)), default=None)

    def _evict_chunk(self, victim: DeliveryRow) -> None:
        """What else is in its chunk, and has not been delivered, moves to chunks of its own."""
        db, survivors = self._db, []
        query = f"""{SELECT_DELIVERIES} WHERE id >= ?1 AND chunk = ?1
            AND id < coalesce((SELECT min(id) FROM chunks WHERE id > ?1), 1e18)"""
        for row in map(DeliveryRow._make, db.execute(query, (victim.chunk,)).fetchall()):
            if row == victim or row.state in _DELIVERED:
                self._delete(row)
            else:
                survivors.append(row)
        payload = None
        with suppress(Damaged):  # The survivors then have no chunk, which reads as damage too.
            payload = read_chunk(db, victim.chunk) if survivors else None
        db.execute("DELETE FROM chunks WHERE id = ?", (victim.chunk,))
        for row in survivors:
            if payload:
                write_chunk(db, row.id, Chunk.of(payload.cut(row.start, row.length)))
            insert_delivery(db, row._replace(chunk=row.id, start=0))

    def _delete(self, row: DeliveryRow) -> None:
        db, end = self._db, row.id + row.entries
        for table in ("runs", "parts", "pauses"):
            db.execute(f"DELETE FROM {table} WHERE seq >= ? AND seq < ?", (row.id, end))
        db.execute("DELETE FROM deliveries WHERE id = ?", (row.id,))
        db.execute("DELETE FROM resumptions WHERE seq <= (SELECT min(id) FROM deliveries)")
        self._database.ledger.hold(row.state, -row.amount)
        if row.state == "failed":
            self._database.ledger.lose(_EVICTED, row.service, row.amount)
