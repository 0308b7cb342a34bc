"""Adds entries to the journal, and knows which it has."""

import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from runtrace_sidecar.journal import pauses
from runtrace_sidecar.journal.chunks import write_chunk
from runtrace_sidecar.journal.database import Database
from runtrace_sidecar.journal.deliveries import DeliveryRow, insert_delivery
from runtrace_sidecar.journal.entries import NewChunk, RunRow
from runtrace_sidecar.journal.schema import State

# Many rows a statement, since sqlite3 gives up the GIL for each statement that it runs.
_ROWS_PER_INSERT = 25
_RUN_WIDTH = 1 + len(RunRow.__struct_fields__)
_RUN_VALUES = f"({', '.join('?' * _RUN_WIDTH)})"
_FIND_RUNS = "SELECT run_id, started_at, ended_at, status FROM runs WHERE run_id IN ({})"


class Identity(Struct, gc=False):
    """Two runs with one id are the same run if these are equal."""

    started_at: int
    ended_at: int
    status: str


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find_runs(self, run_ids: Sequence[str]) -> dict[str, Identity]:
        with self._database.reading() as db:
            rows = db.execute(_FIND_RUNS.format(",".join("?" * len(run_ids))), run_ids)
            return {run_id: Identity(*rest) for run_id, *rest in rows}

    def has_part(self, run_id: str, number: int) -> bool:
        with self._database.reading() as db:
            query = "SELECT 1 FROM parts WHERE run_id = ? AND number = ?"
            return bool(db.execute(query, (run_id, number)).fetchall())

    def next_seq(self) -> int:
        query = "SELECT id + entries FROM deliveries ORDER BY id DESC LIMIT 1"
        (seq,) = self._database.connection.execute(query).fetchone() or (1,)
        return int(seq)

    def append(self, new: NewChunk, first: int, state: State) -> None:
        """Number the entries from `first`. Call inside a transaction, once there is room."""
        db, ledger, amount = self._database.connection, self._database.ledger, new.amount
        run_values: list[object] = []
        for seq, entry in enumerate(new.entries, first):
            if type(entry.row) is RunRow:
                run_values += (seq, *astuple(entry.row))
            else:
                db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?)", (seq, *astuple(entry.row)))
            if entry.pause_names:
                pauses.note_pause(db, seq, entry.pause_names)
        for start in range(0, len(run_values), _ROWS_PER_INSERT * _RUN_WIDTH):
            some = run_values[start : start + _ROWS_PER_INSERT * _RUN_WIDTH]
            rows = ", ".join([_RUN_VALUES] * (len(some) // _RUN_WIDTH))
            db.execute(f"INSERT INTO runs VALUES {rows}", some)
        write_chunk(db, first, new.chunk)
        row = DeliveryRow(
            id=first,
            entries=len(new.entries),
            chunk=first,
            start=0,
            length=new.length,
            runs=amount.runs,
            spans=amount.spans,
            size=amount.size,
            service=new.service,
            received_at=time.time(),
            state=state,
        )
        insert_delivery(db, row)
        ledger.count("received", amount)
        ledger.hold(state, amount)
        if state == "local":
            ledger.count("exported", amount)
