"""The journal's one writing connection, and its transactions.

Invariants:
- A transaction is all or nothing, counters included.
- While the disk fails, what has happened all the same lives in memory, and rides with the next
  commit.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.journal import files
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.ledger import Ledger

_SECONDS_BETWEEN_WAITS = 5


class Statement(NamedTuple):
    sql: str
    parameters: tuple[object, ...]


class Database:
    def __init__(self, path: Path, connection: sqlite3.Connection, budget: Budget) -> None:
        self.path = path
        self.connection = connection
        self.ledger = Ledger(self.connection, budget.remembered)
        self.problem: str | None = None
        """Why the last write failed, until one succeeds."""
        self.on_damage: Callable[[], None] = lambda: None
        """Called when the file proves damaged, which the next start will then salvage."""
        self.unsaved: dict[Hashable, Statement] = {}
        """Changes that ride with the next commit. Add to it inside `counting`."""
        self.max_log_bytes = 2 * budget.checkpoint
        self._log_room = budget.max_disk - budget.capacity - budget.request
        self._next_wait_at = 0.0
        self._wal = Path(f"{path}-wal")
        self._log = ThrottledLog()
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            self.save()
            self.connection.close()

    def file_bytes(self) -> int:
        return sum(_size(Path(f"{self.path}{suffix}")) for suffix in ("", "-wal", "-shm"))

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Raises Unavailable if the disk fails."""
        with self._lock:
            try:
                yield self.connection
            except sqlite3.Error as error:
                raise self._disk_failed(error) from None

    @contextmanager
    def transaction(self, *, fsync: bool = True) -> Iterator[Ledger]:
        """Raises Unavailable if the disk fails or is full."""
        with self._lock:
            try:
                self._begin(fsync)
                yield self.ledger
                self.ledger.write(self.connection)
                self.connection.execute("COMMIT")
            except BaseException as error:
                self.ledger.discard()
                with suppress(sqlite3.Error):
                    self.connection.rollback()
                if isinstance(error, sqlite3.Error | OSError):
                    raise self._disk_failed(error) from None
                raise
            self.unsaved.clear()
            self.ledger.publish(saved=True)
            self.problem = None

    @contextmanager
    def counting(self, *, fsync: bool = True) -> Iterator[Ledger]:
        """Count what has happened, whether or not the disk works."""
        with self._lock:
            try:
                yield self.ledger
            finally:
                self.ledger.publish(saved=False)
            self.save(fsync=fsync)

    def save(self, *, fsync: bool = True) -> None:
        with self._lock, suppress(Unavailable):
            if self.unsaved or self.ledger.has_unsaved:
                with self.transaction(fsync=fsync):
                    pass

    def _begin(self, fsync: bool) -> None:
        db = self.connection
        if (log_bytes := _size(self._wal)) > self.max_log_bytes:
            self._empty_log(log_bytes)
        db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        db.execute("BEGIN IMMEDIATE")
        for statement in self.unsaved.values():
            db.execute(statement.sql, statement.parameters)

    def _empty_log(self, log_bytes: int) -> None:
        """A reader keeps the log from emptying. Ours are soon done, but a backup may not be."""
        is_full = log_bytes > self._log_room
        if time.monotonic() >= self._next_wait_at:
            [(is_busy, _, _)] = self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not is_busy:
                return
            self._next_wait_at = time.monotonic() + (1 if is_full else _SECONDS_BETWEEN_WAITS)
        if is_full:
            raise sqlite3.OperationalError("another program has long been reading it")

    def _disk_failed(self, error: Exception) -> Unavailable:
        if files.is_damage(error):
            with suppress(OSError):
                files.damage_mark(self.path).touch()
                self.on_damage()
        self.problem = f"cannot write the journal: {error}"
        with suppress(sqlite3.Error):  # On a full disk, the log's own room may do for a retry.
            self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._log.warn(
            "disk",
            f"{self.problem}. New runs are refused and clients keep them; "
            f"free or repair the disk that holds {self.path.parent}",
        )
        return Unavailable(self.problem)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
