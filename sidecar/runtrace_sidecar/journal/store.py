"""The journal's one writer.

Invariants:
- `append` returns only after fsync.
- received + retried = exported + failed at stage `sidecar` + pending, in every commit and in
  every snapshot of the ledger.
- Pending runs are never deleted.
- While the disk fails, outcomes and counters live in memory and ride with the next commit.
"""

import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.journal import schema
from runtrace_sidecar.journal.budget import Budget, payload_cost, row_cost
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.journal.schema import PAGE_SIZE, Damaged, Packed, Payload, RunRow, State

# Many rows a statement, since sqlite3 gives up the GIL for each statement that it runs.
_ROWS_PER_INSERT = 25
_IDS_PER_LOOKUP = 100
_ROW = "(NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_INSERT_RUNS = "INSERT INTO runs VALUES " + ", ".join([_ROW] * _ROWS_PER_INSERT)
_FIND_RUNS = "SELECT run_id, started_at, ended_at, status FROM runs WHERE run_id IN ({})"


class NewBatch(NamedTuple):
    service: str
    packed: Packed
    rows: list[RunRow]
    size: int
    otlp_size: int

    @classmethod
    def of(cls, service: str, payload: Payload, rows: list[RunRow]) -> "NewBatch":
        packed = payload.pack()
        size = payload_cost(packed) + sum(map(row_cost, rows))
        return cls(service, packed, rows, size, sum(map(len, payload)))


class Batch(NamedTuple):
    id: int
    runs: int
    size: int
    service: str
    payload: Payload


class Journal:
    def __init__(self, folder: Path, max_disk: int) -> None:
        self.path = folder / schema.FILE_NAME
        self.budget = self._fitting = Budget(max_disk)
        self.problem: str | None = None
        """Why the last write failed, until one succeeds."""
        self.has_work = threading.Event()
        self._wal = Path(f"{self.path}-wal")
        self._log = ThrottledLog()
        self._lock = threading.RLock()
        self._unsaved: dict[int, tuple[State, str]] = {}
        self._folder_lock = schema.lock_folder(folder)
        try:
            self._db = schema.open_for_writing(self.path)
        except BaseException:
            self._folder_lock.close()
            raise
        self._db.executescript(
            f"PRAGMA wal_autocheckpoint = {self.budget.checkpoint // PAGE_SIZE};"
            f"PRAGMA journal_size_limit = {2 * self.budget.checkpoint};"
        )
        self.ledger = Ledger(self._db, max_marks=min(self.budget.capacity // 2000, 50_000))
        if self.path.stat().st_size > self.budget.capacity * 1.05:
            self._shrink()

    def close(self) -> None:
        with self._lock:
            self.save()
            self._db.close()
            self._folder_lock.close()

    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.parent.glob(f"{self.path.name}*"))

    # Commits

    @contextmanager
    def transaction(self, *, fsync: bool = True) -> Iterator[Ledger]:
        """All or nothing, counters included. Raises Unavailable if the disk fails or is full."""
        with self._lock:
            try:
                self._begin(fsync)
                yield self.ledger
                self.ledger.write(self._db)
                self._db.execute("COMMIT")
            except BaseException as error:
                self.ledger.discard()
                with suppress(sqlite3.Error):
                    self._db.rollback()
                if isinstance(error, sqlite3.Error | OSError):
                    raise self._disk_failed(error) from None
                raise
            self._unsaved.clear()
            self.ledger.publish(saved=True)
            self.problem = None

    @contextmanager
    def noting(self, *, fsync: bool = True) -> Iterator[Ledger]:
        """Count what has happened, whether or not the disk works."""
        with self._lock:
            try:
                yield self.ledger
            finally:
                self.ledger.publish(saved=False)
            self.save(fsync=fsync)

    def save(self, *, fsync: bool = True) -> None:
        with self._lock, suppress(Unavailable):
            if self._unsaved or self.ledger.has_unsaved:
                with self.transaction(fsync=fsync):
                    pass

    def _begin(self, fsync: bool) -> None:
        # A reader can keep the automatic checkpoint from emptying the log; this one waits.
        with suppress(FileNotFoundError):
            if self._wal.stat().st_size > 2 * self._fitting.checkpoint:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        self._db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        self._db.execute("BEGIN IMMEDIATE")
        self._db.executemany(
            "UPDATE batches SET state = ?, reason = ? WHERE id = ?",
            [(*outcome, batch_id) for batch_id, outcome in self._unsaved.items()],
        )

    def _disk_failed(self, error: Exception) -> Unavailable:
        self.problem = f"cannot write the journal: {error}"
        with suppress(sqlite3.Error):  # On a full disk, the log's own room may do for a retry.
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._log.warn(
            "disk",
            f"{self.problem}. New runs are refused and clients keep them; "
            f"free or repair the disk that holds {self.path.parent}",
        )
        return Unavailable(self.problem)

    # Taking runs in

    def find(self, run_ids: Sequence[str]) -> dict[str, tuple[int, int, str]]:
        """The start, end and status of those runs that are in the journal."""
        found = {}
        with self._lock:
            for start in range(0, len(run_ids), _IDS_PER_LOOKUP):
                some = run_ids[start : start + _IDS_PER_LOOKUP]
                try:
                    rows = self._db.execute(_FIND_RUNS.format(",".join("?" * len(some))), some)
                    found.update({row[0]: row[1:] for row in rows})
                except sqlite3.Error as error:
                    raise self._disk_failed(error) from None
        return found

    def append(self, batches: list[NewBatch], state: State) -> None:
        """Call inside `transaction`."""
        if batches:
            self._make_room(sum(batch.size for batch in batches))
        for service, packed, rows, size, otlp_size in batches:
            [(first,)] = self._db.execute("SELECT coalesce(max(seq), 0) + 1 FROM runs")
            whole = len(rows) - len(rows) % _ROWS_PER_INSERT
            for start in range(0, whole, _ROWS_PER_INSERT):
                some = rows[start : start + _ROWS_PER_INSERT]
                self._db.execute(_INSERT_RUNS, list(chain.from_iterable(some)))
            self._db.executemany(f"INSERT INTO runs VALUES {_ROW}", rows[whole:])
            self._insert((first, len(rows), size, service, otlp_size, time.time(), state), packed)
            self.ledger.add(len(rows), "received")
            self.ledger.hold(state, len(rows), size)
            if state == "local":
                self.ledger.add(len(rows), "exported")

    def _insert(self, batch: tuple[int, int, int, str, int, float, State], packed: Packed) -> None:
        self._db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, '')", batch)
        self._db.execute("INSERT INTO payloads VALUES (?, ?, ?, ?)", (batch[0], *packed))

    def _make_room(self, size: int) -> None:
        capacity = self.budget.capacity
        # Checked first, so that nothing is evicted for a request that is refused anyway.
        if self.ledger.get("bytes", "pending") + size > capacity or not self._evict(
            capacity - size
        ):
            self._log.warn(
                "full",
                "the journal is full of runs that the backend has not confirmed. New runs are "
                "refused and clients keep them; restore the backend or raise --max-disk",
            )
            raise Unavailable("the journal is full")
        # On a disk with less room than --max-disk, history must not be what fills it up.
        free = shutil.disk_usage(self.path).free
        self._fitting = self.budget
        if free < self.budget.max_disk:
            self._fitting = Budget(min(free + self.file_bytes(), self.budget.max_disk))
            self._evict(self._fitting.capacity - size, keep_failed=True)

    def _evict(self, goal: int, *, keep_failed: bool = False) -> bool:
        """Delete delivered history, then failed runs, oldest first, until `goal` bytes are used."""
        while self._used_bytes() > goal:
            victim = self._oldest("exported", "local")
            if not (victim or keep_failed):
                victim = self._oldest("failed")
            if not victim:
                return False
            batch_id, runs, size, service, state = victim
            self._db.execute("DELETE FROM runs WHERE seq >= ?1 AND seq < ?1 + ?2", (batch_id, runs))
            self._delete(batch_id)
            self.ledger.hold(state, -runs, -size)
            if state == "failed":
                self.ledger.lose(runs, "evicted", service, "sidecar", "disk_full")
        return True

    def _used_bytes(self) -> int:
        [(pages,)] = self._db.execute("PRAGMA page_count")
        [(free,)] = self._db.execute("PRAGMA freelist_count")
        return int(pages - free) * PAGE_SIZE

    def _oldest(self, *states: State) -> tuple[int, int, int, str, State] | None:
        query = "SELECT id, runs, bytes, service, state FROM batches WHERE state = ? ORDER BY id"
        firsts = (self._db.execute(f"{query} LIMIT 1", (state,)).fetchone() for state in states)
        return min(filter(None, firsts), default=None)

    def _delete(self, batch_id: int) -> None:
        self._db.execute("DELETE FROM batches WHERE id = ?", (batch_id,))
        self._db.execute("DELETE FROM payloads WHERE id = ?", (batch_id,))

    def _shrink(self) -> None:
        """Fit a journal that was written under a higher --max-disk."""
        with suppress(Unavailable, sqlite3.Error):
            with self.transaction():
                self._evict(self.budget.capacity)
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    # Delivering them

    def pending(self, max_bytes: int, *, newest: bool = False) -> list[Batch]:
        """The oldest (or newest) unconfirmed batches that fit in `max_bytes`, at least one."""
        batches: list[Batch] = []
        damaged: list[Batch] = []
        with self._lock:
            rows = self._db.execute(
                "SELECT id, runs, bytes, service, otlp_bytes FROM batches"
                f" WHERE state = 'pending' ORDER BY id {'DESC' if newest else ''}"
            )
            for batch_id, runs, size, service, otlp_size in rows:
                if batch_id in self._unsaved:
                    continue
                if (max_bytes := max_bytes - otlp_size) < 0 and batches:
                    break
                [payload] = self._db.execute(
                    "SELECT resource, scope, spans FROM payloads WHERE id = ?", (batch_id,)
                )
                try:
                    batches.append(Batch(batch_id, runs, size, service, Payload.unpack(payload)))
                except Damaged as error:
                    damaged.append(Batch(batch_id, runs, size, service, Payload(b"", b"", b"")))
                    self._log.warn("damaged", f"{runs} run(s) failed: {error}; check the disk")
            rows.close()
            if damaged:
                self.settle(damaged, "damaged")
        return batches

    def settle(self, batches: Iterable[Batch], failure: str | None = None) -> None:
        """Record the backend's last word: success, or the reason of a failure."""
        state: State = "failed" if failure else "exported"
        # A success needs no fsync: if the power fails, the runs are sent once more.
        with self.noting(fsync=bool(failure)) as ledger:
            for batch in batches:
                self._unsaved[batch.id] = (state, failure or "")
                ledger.hold("pending", -batch.runs, -batch.size)
                ledger.hold(state, batch.runs, batch.size)
                if failure:
                    ledger.lose(batch.runs, "failed", batch.service, "sidecar", failure)
                else:
                    ledger.add(batch.runs, "exported")

    def split(self, batch: Batch) -> tuple[Batch, Batch]:
        """Halve a pending batch of two or more runs, so that the halves can fare differently."""
        half, spans = batch.runs // 2, batch.payload.spans
        with self.transaction(fsync=False):
            [(cut, received_at)] = self._db.execute(
                "SELECT sum(length), (SELECT received_at FROM batches WHERE id = ?1)"
                " FROM runs WHERE seq >= ?1 AND seq < ?1 + ?2",
                (batch.id, half),
            )
            head = batch.payload._replace(spans=spans[:cut])
            tail = batch.payload._replace(spans=spans[cut:])
            size = batch.size * cut // len(spans)
            halves = (
                Batch(batch.id, half, size, batch.service, head),
                Batch(batch.id + half, batch.runs - half, batch.size - size, batch.service, tail),
            )
            self._delete(batch.id)
            for each in halves:
                otlp_size = sum(map(len, each.payload))
                self._insert((*each[:4], otlp_size, received_at, "pending"), each.payload.pack())
        return halves

    def retry(self, *, everything: bool) -> int:
        """Queue failed runs again; with `everything`, also partly taken and local ones."""
        chosen = (
            "state IN ('failed', 'local')"
            if everything
            else "state = 'failed' AND reason != 'backend_partial'"
        )
        with self.transaction() as ledger:
            totals = self._db.execute(
                f"SELECT state, sum(runs), sum(bytes) FROM batches WHERE {chosen} GROUP BY state"
            ).fetchall()
            self._db.execute(f"UPDATE batches SET state = 'pending', reason = '' WHERE {chosen}")
            for state, runs, size in totals:
                ledger.hold(state, -runs, -size)
                ledger.hold("pending", runs, size)
                ledger.add(runs, "retried")
        self.has_work.set()
        return sum(runs for _, runs, _ in totals)
