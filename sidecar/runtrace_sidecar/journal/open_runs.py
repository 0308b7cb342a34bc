"""The runs that have sent parts but no ending, and those that were ended when their host was lost.

Invariants:
- An open run's row is its latest part, whatever the order of arrival.
- A run that has ended has no such row, unless it was ended here and its host has come back.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from runtrace.contract.labels import label
from runtrace.contract.limits import MAX_FIELD_CHARS
from runtrace.contract.model import Part
from runtrace_sidecar.journal.chunks import Damaged, compress, decompress
from runtrace_sidecar.journal.database import Database
from runtrace_sidecar.otlp import mapping
from runtrace_sidecar.processors.lost_hosts import LostSpans
from runtrace_sidecar.processors.normalise import SLOT_NAME
from runtrace_sidecar.spans import Segment, TypedSpan


class OpenRow(NamedTuple):
    """A row of `open_runs`, without `id`."""

    run_id: str
    number: int
    instance: str
    service: str
    started_at: int
    status: str
    trace_id: str
    kind: str
    name: str
    session_id: str
    parent_span_id: str
    span_id: str | None
    span_name: str | None
    span_started_at: int | None
    segment: bytes


class OpenRun(NamedTuple):
    service: str
    latest: Segment


class LostRun(NamedTuple):
    run_id: str
    number: int
    """Of its latest part."""
    spans: LostSpans


_COLUMNS = ", ".join(OpenRow._fields)
_KEEP_LATEST = f"""
    INSERT INTO open_runs ({_COLUMNS}) SELECT {", ".join(f":{name}" for name in OpenRow._fields)}
    WHERE coalesce(
        (SELECT NOT has_ended AND number < :number FROM lost_runs WHERE run_id = :run_id),
        NOT EXISTS (SELECT 1 FROM runs WHERE run_id = :run_id)
    )
    ON CONFLICT (run_id) DO UPDATE
    SET ({_COLUMNS}) = ({", ".join(f"excluded.{name}" for name in OpenRow._fields)})
    WHERE excluded.number > number OR excluded.instance != instance"""


def open_row(service: str, segment: Segment, part: Part) -> OpenRow:
    run, own = segment.run, segment.run.span
    span = _current_span(segment.open_spans or [])
    name = span and _name(span, segment.open_spans or [])
    return OpenRow(
        run_id=run.run_id,
        number=part.number,
        instance=label(part.instance),
        service=service,
        started_at=own.started_at,
        status="paused" if own.status == "paused" else "running",
        trace_id=run.trace_id.hex(),
        kind=(own.kind or "")[:MAX_FIELD_CHARS],
        name=(own.name or "")[:MAX_FIELD_CHARS],
        session_id=(run.session_id or "")[:MAX_FIELD_CHARS],
        parent_span_id=own.parent_id.hex(),
        span_id=span.span_id.hex() if span else None,
        span_name=name[:MAX_FIELD_CHARS] if name else None,
        span_started_at=span.started_at if span else None,
        segment=compress(msgspec.json.encode(replace(segment, spans=[]))),
    )


def _current_span(open_spans: list[TypedSpan]) -> TypedSpan | None:
    """Of the innermost, the one that has been open longest: it is the likeliest to be stuck."""
    parents = {span.parent_id for span in open_spans}
    innermost = (span for span in open_spans if span.span_id not in parents)
    return min(innermost, key=lambda span: span.started_at, default=None)


def _name(span: TypedSpan, open_spans: list[TypedSpan]) -> str:
    if span.name == SLOT_NAME:  # The host knows it as the span above.
        span = next((each for each in open_spans if each.span_id == span.parent_id), span)
    return mapping.span_name(mapping.SPAN_KIND, span.kind or "", span.name or "")


def read_segment(stored: bytes) -> Segment:
    return msgspec.json.decode(decompress(stored), type=Segment)


class OpenRuns:
    """Methods that write must be called inside a transaction."""

    def __init__(self, database: Database, max_lost: int) -> None:
        self._database = database
        self._db = database.connection
        self._max_lost = max_lost

    def instances(self) -> set[str]:
        with self._database.reading() as db:
            return {instance for (instance,) in db.execute("SELECT instance FROM open_runs")}

    def has_any(self, instance: str) -> bool:
        with self._database.reading() as db:
            query = "SELECT 1 FROM open_runs WHERE instance = ? LIMIT 1"
            return bool(db.execute(query, (instance,)).fetchall())

    def of_instance(self, instance: str, max_runs: int, max_bytes: int) -> list[OpenRun]:
        found = []
        query = "SELECT id, service, segment FROM open_runs WHERE instance = ? LIMIT ?"
        with self._database.reading() as db:
            rows = db.execute(query, (instance, max_runs))
            for row_id, service, stored in rows:
                try:
                    found.append(OpenRun(service, read_segment(stored)))
                except Damaged:  # It must not keep the others open for ever.
                    db.execute("DELETE FROM open_runs WHERE id = ?", (row_id,))
                if (max_bytes := max_bytes - len(stored)) < 0:
                    break
            rows.close()
        return found

    def lost_spans(self, run_id: str) -> LostSpans:
        """Empty unless the run was ended here."""
        with self._database.reading() as db:
            row = db.execute("SELECT spans FROM lost_runs WHERE run_id = ?", (run_id,)).fetchone()
        return msgspec.json.decode(row[0], type=LostSpans) if row else {}

    def keep_latest(self, rows: list[OpenRow]) -> None:
        self._db.executemany(_KEEP_LATEST, [row._asdict() for row in rows])

    def forget_ended(self, first_seq: int) -> None:
        """Those whose endings are among the entries from `first_seq` on."""
        if self._db.execute("SELECT 1 FROM open_runs LIMIT 1").fetchall():
            self._db.execute(
                "DELETE FROM open_runs WHERE run_id IN (SELECT run_id FROM runs WHERE seq >= ?)",
                (first_seq,),
            )

    def forget(self, run_id: str) -> None:
        self._db.execute("DELETE FROM open_runs WHERE run_id = ?", (run_id,))

    def note_loss(self, run: LostRun) -> None:
        cursor = self._db.execute(
            "REPLACE INTO lost_runs VALUES (NULL, ?, ?, FALSE, ?)",
            (run.run_id, run.number, msgspec.json.encode(run.spans)),
        )
        oldest_kept = (cursor.lastrowid or 0) - self._max_lost
        self._db.execute("DELETE FROM lost_runs WHERE id < ?", (oldest_kept,))

    def note_true_ending(self, run_id: str) -> None:
        self._db.execute("UPDATE lost_runs SET has_ended = TRUE WHERE run_id = ?", (run_id,))
        self.forget(run_id)
