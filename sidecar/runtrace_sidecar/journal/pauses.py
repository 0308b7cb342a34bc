"""Tells which paused runs still wait: those that no later run names as what it resumes."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from runtrace.contract import ids
from runtrace_sidecar.spans import RunHeader

KEY = "pauseKey"
IS_WAITING = """(r.status = 'paused' AND EXISTS (SELECT 1 FROM pauses WHERE seq = r.seq)
    AND NOT EXISTS (SELECT 1 FROM pauses p JOIN resumptions later USING (name)
        WHERE p.seq = r.seq AND later.started_at > r.started_at))"""
"""SQL, about the row `r` of `runs`."""


class Resumption(NamedTuple):
    name: str
    started_at: int


def pause_names(run: RunHeader) -> list[str]:
    """A run that paused inside another is resumed with the top of its tree."""
    root = ids.run_span_id(run.root_run_id or run.run_id)
    return list({run.span.span_id.hex(), root.hex(), *_pause_key(run)})


def resumptions(run: RunHeader) -> list[Resumption]:
    linked = [link.span_id.hex() for link in run.links or () if link.relation == "resumes"]
    return [Resumption(name, run.span.started_at) for name in (*linked, *_pause_key(run))]


def _pause_key(run: RunHeader) -> list[str]:
    key = (run.span.attributes or {}).get(KEY)
    return [key] if key else []


def note_pause(db: sqlite3.Connection, seq: int, names: list[str]) -> None:
    db.executemany("INSERT INTO pauses VALUES (?, ?)", [(seq, name) for name in names])


def note_resumptions(db: sqlite3.Connection, seq: int, found: Iterable[Resumption]) -> None:
    """They are kept until the entries before `seq` are gone."""
    db.executemany(
        "INSERT INTO resumptions VALUES (?, ?, ?) ON CONFLICT DO UPDATE"
        " SET started_at = max(started_at, excluded.started_at), seq = excluded.seq",
        [(each.name, each.started_at, seq) for each in found],
    )
