"""Makes the rows that a salvage could read agree with each other, and counts what is gone.

Chunks are the truth: the index and the delivery state of one that is whole can be made anew.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import astuple
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans

from runtrace.contract import framing
from runtrace.contract.limits import MAX_FIELD_CHARS
from runtrace.contract.refusals import LossKind
from runtrace_sidecar.journal import budget
from runtrace_sidecar.journal.chunks import Damaged, Payload, read_chunk
from runtrace_sidecar.journal.counters import Amount, Counters
from runtrace_sidecar.journal.deliveries import (
    ENTRY_LENGTHS,
    SELECT_DELIVERIES,
    DeliveryRow,
    insert_delivery,
)
from runtrace_sidecar.journal.entries import PartRow, RunRow
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.journal.schema import State
from runtrace_sidecar.otlp import mapping

_DAMAGED = LossKind("failed", "sidecar", "damaged")
_UNKNOWN_SERVICE = "unknown_service"
_INDEX_TABLES = ("runs", "parts", "pauses")


def repair(db: sqlite3.Connection, unknown_state: State) -> None:
    with db:
        db.execute("BEGIN")
        db.execute(
            "INSERT INTO identity SELECT hex(randomblob(12))"
            " WHERE NOT EXISTS (SELECT * FROM identity)"
        )
        chunk_ids = [chunk_id for (chunk_id,) in db.execute("SELECT id FROM chunks ORDER BY id")]
        for chunk_id, end in zip(chunk_ids, [*chunk_ids[1:], 2**62], strict=False):
            _repair_chunk(db, chunk_id, end, unknown_state)
        unreadable = "deliveries WHERE chunk NOT IN (SELECT id FROM chunks)"
        gone = db.execute(
            f"SELECT service, state, sum(runs), sum(spans) FROM {unreadable} GROUP BY 1, 2"
        ).fetchall()
        db.execute(f"DELETE FROM {unreadable}")
        for table in _INDEX_TABLES:
            db.execute(
                f"DELETE FROM {table} WHERE seq >= coalesce((SELECT id + entries FROM deliveries"
                " WHERE id <= seq ORDER BY id DESC LIMIT 1), 0)"
            )
        ledger = Ledger(db, max_marks=2**31)
        for service, state, runs, spans in gone:
            if state == "pending":
                ledger.lose(_DAMAGED, service, Amount(runs, spans))
        ledger.publish(saved=False)
        _balance(ledger, ledger.published)
        ledger.note_damage(sum(runs for _, _, runs, _ in gone))
        ledger.write(db)


def _balance(ledger: Ledger, counters: Counters) -> None:
    """Pending runs of which no row is left show only as a gap in the balance."""
    gap = counters.flow("received") + counters.flow("retried")
    gap += -(counters.flow("exported") + counters.held("pending"))
    for each in counters.losses():
        if (each.kind.outcome, each.kind.stage) == ("failed", "sidecar"):
            gap += -each.amount
    ledger.lose(_DAMAGED, _UNKNOWN_SERVICE, Amount(max(gap.runs, 0), max(gap.spans, 0)))
    ledger.count("retried", Amount(max(-gap.runs, 0), max(-gap.spans, 0)))


def _repair_chunk(db: sqlite3.Connection, chunk_id: int, end: int, unknown_state: State) -> None:
    try:
        payload = read_chunk(db, chunk_id)
    except (Damaged, TypeError):
        db.execute("DELETE FROM chunks WHERE id = ?", (chunk_id,))
        return
    query = f"{SELECT_DELIVERIES} WHERE id >= ? AND id < ? AND chunk = ?"
    rows = [DeliveryRow(*row) for row in db.execute(query, (chunk_id, end, chunk_id))]
    if sum(row.length for row in rows) != len(payload.spans):
        db.execute("DELETE FROM deliveries WHERE chunk = ?", (chunk_id,))
        [(size,)] = db.execute("SELECT length(spans) FROM chunks WHERE id = ?", (chunk_id,))
        whole = DeliveryRow(
            id=chunk_id,
            entries=0,
            chunk=chunk_id,
            start=0,
            length=len(payload.spans),
            runs=0,
            spans=framing.count_fields(payload.spans),
            size=budget.room_for_blob(size),
            service=_service(payload),
            received_at=time.time(),
            state=unknown_state,
        )
        _index_again(db, whole, payload, end)
        return
    for row in rows:
        if len(db.execute(ENTRY_LENGTHS, (row.id, row.id + row.entries)).fetchall()) != row.entries:
            _index_again(db, row, payload.cut(row.start, row.length), row.id + row.entries)


def _service(payload: Payload) -> str:
    pairs = Resource.FromString(payload.resource).attributes
    return next((p.value.string_value for p in pairs if p.key == "service.name"), _UNKNOWN_SERVICE)


def _index_again(db: sqlite3.Connection, delivery: DeliveryRow, payload: Payload, end: int) -> None:
    for table in _INDEX_TABLES:
        db.execute(f"DELETE FROM {table} WHERE seq >= ? AND seq < ?", (delivery.id, end))
    rows = list(_index_rows(payload.spans))
    for seq, row in enumerate(rows, delivery.id):
        if isinstance(row, RunRow):
            with suppress(sqlite3.IntegrityError):  # Then it is found only as a part.
                db.execute(
                    f"INSERT INTO runs VALUES (?{', ?' * len(astuple(row))})", (seq, *astuple(row))
                )
                continue
        # The number is lost, so it gets one that no host's part has.
        db.execute(
            "INSERT INTO parts VALUES (?, ?, ?, ?, ?)", (seq, "", -seq, row.trace_id, row.length)
        )
    runs = sum(isinstance(row, RunRow) for row in rows)
    insert_delivery(db, delivery._replace(entries=len(rows), runs=runs))


def _index_rows(spans: bytes) -> Iterator[RunRow | PartRow]:
    """An entry begins at a run's own span, or where the trace changes."""
    row: RunRow | PartRow | None = None
    start = 0
    for _, end in framing.fields(spans):
        [span] = ScopeSpans.FromString(spans[start:end]).spans
        value = {pair.key: pair.value.string_value for pair in span.attributes}.get
        run_id, trace_id = value(mapping.RUN_ID), span.trace_id.hex()
        if row and (run_id or trace_id != row.trace_id):
            yield row
            row = None
        if run_id:
            kind = value(mapping.RUN_KIND, "")
            shape = mapping.SHAPES.get((mapping.RUN_KIND, kind), mapping.PLAIN)
            row = RunRow(
                run_id=run_id,
                started_at=span.start_time_unix_nano,
                ended_at=span.end_time_unix_nano,
                status=value(mapping.STATUS, ""),
                trace_id=trace_id,
                kind=kind,
                name=span.name.removeprefix(f"{shape.verb} ")[:MAX_FIELD_CHARS],
                code=value(mapping.CODE, ""),
                session_id=value(mapping.SESSION, ""),
                length=0,
            )
        row = row or PartRow("", 0, trace_id, 0)
        row.length += end - start
        start = end
    if row:
        yield row
