"""The journal's writing side, assembled.

Invariant: `commit` returns only after fsync, and stores all of its changes or none.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from runtrace_sidecar.errors import UserError
from runtrace_sidecar.journal import files, migrations, pauses, schema, shrinking
from runtrace_sidecar.journal.budget import Budget, room_for_blob
from runtrace_sidecar.journal.counters import Counters
from runtrace_sidecar.journal.database import Database
from runtrace_sidecar.journal.deliveries import Deliveries
from runtrace_sidecar.journal.entries import NewChunk
from runtrace_sidecar.journal.eviction import Eviction
from runtrace_sidecar.journal.history import History
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.journal.open_runs import OpenRow, OpenRuns
from runtrace_sidecar.journal.pauses import Resumption
from runtrace_sidecar.journal.salvage import salvage_if_damaged
from runtrace_sidecar.journal.schema import State
from runtrace_sidecar.journal.totals_log import TotalsLog


@dataclass
class Changes:
    chunks: list[NewChunk] = field(default_factory=list)
    open_rows: list[OpenRow] = field(default_factory=list)
    true_endings: list[str] = field(default_factory=list)
    """The runs that were ended here as lost, and whose host has now ended them."""
    resumptions: list[Resumption] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The room that they take on disk."""
        open_runs = sum(room_for_blob(len(row.segment)) for row in self.open_rows)
        return open_runs + sum(chunk.amount.size for chunk in self.chunks)


class Journal:
    def __init__(self, folder: Path, max_disk: int, *, embedded: bool = False) -> None:
        self.path = folder / schema.FILE_NAME
        self.budget = budget = Budget(max_disk)
        self._new_state: State = "local" if embedded else "pending"
        with ExitStack() as opened:
            opened.enter_context(files.lock_folder(folder))
            self.database = database = Database(self.path, self._open(), budget)
            opened.callback(database.close)
            [(self.id,)] = database.connection.execute("SELECT id FROM identity")
            self.history = History(database)
            self.deliveries = Deliveries(database)
            self.open_runs = OpenRuns(database, budget.remembered)
            self.totals_log = TotalsLog(database, budget.totals_log)
            self._eviction = Eviction(database, budget)
            self._opened = opened.pop_all()

    def _open(self) -> sqlite3.Connection:
        try:
            salvage_if_damaged(self.path, self.budget, self._new_state)
            db = files.connect(self.path, self.budget)
            files.create_if_empty(db)
            migrations.migrate(db)
            if shrinking.is_too_large(self.path, self.budget):
                shrinking.shrink(db, self.path, self.budget)
                db = files.connect(self.path, self.budget)
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot write the journal {self.path}: {error}") from None
        return db

    def close(self) -> None:
        self._opened.close()

    @property
    def counters(self) -> Counters:
        return self.database.ledger.published

    @contextmanager
    def commit(self, changes: list[Changes]) -> Iterator[Ledger]:
        """What the block writes or counts is part of the commit. Raises Unavailable."""
        with self.database.transaction() as ledger:
            first = seq = self.history.next_seq()
            if size := sum(each.size for each in changes):
                self._eviction.make_room(size)
            for each in changes:
                for chunk in each.chunks:
                    self.history.append(chunk, seq, self._new_state)
                    seq += len(chunk.entries)
                if each.open_rows:
                    self.open_runs.keep_latest(each.open_rows)
                for run_id in each.true_endings:
                    self.open_runs.note_true_ending(run_id)
                if each.resumptions:
                    pauses.note_resumptions(self.database.connection, seq, each.resumptions)
            self.open_runs.forget_ended(first)
            yield ledger
        self.deliveries.has_work.set()
