"""Format 1 had one row of `batches` for each payload, and counted only runs.

Payloads become chunks as they stand, and `runs` stays as it is, so a full journal does not grow.
Each batch becomes a delivery, for which its spans are counted.
"""

import json
import sqlite3
from collections import Counter

from runtrace.contract import framing
from runtrace.contract.labels import OVERFLOW, label
from runtrace.contract.refusals import LossKind
from runtrace_sidecar.journal.chunks import Damaged, read_chunk
from runtrace_sidecar.journal.counters import Key
from runtrace_sidecar.journal.schema import TABLES

_BATCHES_PER_STEP = 100


def begin(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE payloads RENAME TO chunks")
    # One by one, since `executescript` would commit.
    for statement in TABLES.split(";\n"):
        db.execute(statement)


def step(db: sqlite3.Connection) -> bool:
    batches = db.execute(
        "SELECT id, runs, otlp_bytes FROM batches ORDER BY id LIMIT ?", (_BATCHES_PER_STEP,)
    ).fetchall()
    for batch_id, runs, otlp_bytes in batches:
        try:
            spans = read_chunk(db, batch_id).spans
            length, count = len(spans), framing.count_fields(spans)
        except Damaged:  # The exporter will find that too, and count it.
            length, count = otlp_bytes, runs
        db.execute(
            "INSERT INTO deliveries (id, entries, chunk, start, length, runs, spans, size, service,"
            " received_at, state, reason) SELECT id, runs, id, 0, ?, runs, ?, bytes, service,"
            " received_at, state, reason FROM batches WHERE id = ?",
            (length, count, batch_id),
        )
        db.execute("DELETE FROM batches WHERE id = ?", (batch_id,))
    return bool(batches)


def finish(db: sqlite3.Connection) -> None:
    counters = {
        _new_key(*json.loads(key)): value
        for key, value in db.execute("SELECT key, value FROM ledger ORDER BY rowid")
    }
    counters |= _span_counters(db, {key.service for key in counters})
    db.executemany(
        "INSERT INTO counters VALUES (?, ?)", [(key.as_text(), n) for key, n in counters.items()]
    )
    # A run was rejected for its own fault if those beside it passed, but not if all were rejected.
    db.execute(
        """INSERT INTO unjudged SELECT id FROM (
            SELECT id, reason, lag(reason) OVER by_id AS earlier, lead(reason) OVER by_id AS later
            FROM deliveries WINDOW by_id AS (ORDER BY id)
        ) WHERE reason IN ('backend_unauthorized', 'backend_error')
            OR (reason = 'backend_rejected' AND reason IN (earlier, later))"""
    )
    db.execute("DROP TABLE ledger")
    db.execute("DROP TABLE batches")


def _new_key(name: str, *labels: str) -> Key:
    match name, labels:
        case "loss", (outcome, service, stage, reason):
            return Key("lost", "runs", service, loss=LossKind(outcome, stage, reason))
        case "last_loss", (outcome, service, stage, reason):
            return Key("last_loss", service=service, loss=LossKind(outcome, stage, reason))
        case "mark", (source,):
            return Key("mark", source=source)
        case _, (service,):
            return Key(name, service=service)
        case _:
            return Key(name, "runs")


def _span_counters(db: sqlite3.Connection, services: set[str]) -> Counter[Key]:
    """They begin with the spans that the journal still holds, and so they balance."""
    counters = Counter[Key]()
    for state, service, reason, spans in db.execute(
        "SELECT state, service, reason, sum(spans) FROM deliveries GROUP BY 1, 2, 3"
    ):
        counters[Key("received", "spans")] += spans
        if state in ("exported", "local"):
            counters[Key("exported", "spans")] += spans
        elif state == "failed":
            named = label(service) if label(service) in services else OVERFLOW
            loss = LossKind("failed", "sidecar", reason)
            counters[Key("lost", "spans", named, loss=loss)] += spans
    return counters
