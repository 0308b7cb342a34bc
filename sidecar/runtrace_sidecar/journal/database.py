"""The journal's one writing connection, and its transactions.

Invariants:
- A transaction is all or nothing, counters included.
- While the disk fails, what has happened all the same lives in memory, and rides with the next
  commit.
"""

import sqlite3
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.journal import files
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.ledger import Ledger


class Statement(NamedTuple):
    sql: str
    parameters: tuple[object, ...]


class Database:
    def __init__(self, path: Path, budget: Budget) -> None:
        self.path = path
        self.connection = files.open_for_writing(path, budget)
        self.ledger = Ledger(self.connection, budget.remembered)
        self.problem: str | None = None
        """Why the last write failed, until one succeeds."""
        self.unsaved: dict[Hashable, Statement] = {}
        """Changes that ride with the next commit. Add to it inside `counting`."""
        self.max_log_bytes = 2 * budget.checkpoint
        self._wal = Path(f"{path}-wal")
        self._log = ThrottledLog()
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            self.save()
            self.connection.close()

    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.parent.glob(f"{self.path.name}*"))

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
        # A reader can keep the automatic checkpoint from emptying the log; this one waits.
        with suppress(FileNotFoundError):
            if self._wal.stat().st_size > self.max_log_bytes:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        db.execute("BEGIN IMMEDIATE")
        for statement in self.unsaved.values():
            db.execute(statement.sql, statement.parameters)

    def _disk_failed(self, error: Exception) -> Unavailable:
        self.problem = f"cannot write the journal: {error}"
        with suppress(sqlite3.Error):  # On a full disk, the log's own room may do for a retry.
            self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._log.warn(
            "disk",
            f"{self.problem}. New runs are refused and clients keep them; "
            f"free or repair the disk that holds {self.path.parent}",
        )
        return Unavailable(self.problem)
