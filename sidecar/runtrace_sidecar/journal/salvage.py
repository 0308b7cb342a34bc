"""Saves what can be read of a damaged journal into a new one, and keeps the old file aside.

The new file is made under another name, and takes the journal's only when it is whole. So a
salvage that is killed begins again at the next start.
"""

import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from runtrace.contract.logs import logger
from runtrace_sidecar.journal import files, migrations, repair
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.schema import APPLICATION_ID, State

_MAX_ROWS_AT_ONCE = 32
_MISSES_ONE_BY_ONE = 50_000
_LAST_ROWID = 2**40
_SIDE_FILES = ("-wal", "-shm")
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)


def salvage_if_damaged(path: Path, budget: Budget, unknown_state: State) -> None:
    """Runs whose delivery state is lost get `unknown_state`. Raises OSError or sqlite3.Error."""
    whole = path.with_name("salvaged.db")
    if not whole.exists():
        if not (path.exists() and (damage := files.find_damage(path))):
            return
        logger.warning("the journal is damaged (%s); saving what can be read", damage)
        draft = path.with_name("salvaging.db")
        _remove(draft)
        _remove_older_copies(path)
        _build(path, draft, budget, unknown_state)
        files.replace_durably(draft, whole)
    aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}")
    for suffix in (*_SIDE_FILES, ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    files.damage_mark(path).unlink(missing_ok=True)
    files.replace_durably(whole, path)
    logger.warning("the damaged journal is kept as %s; delete it when you no longer need it", aside)


def _remove(path: Path) -> None:
    for suffix in (*_SIDE_FILES, ""):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _remove_older_copies(path: Path) -> None:
    """A disk that keeps failing must not be filled with them."""
    for older in path.parent.glob(f"{path.name}.damaged-*"):
        older.unlink()


def _build(damaged: Path, draft: Path, budget: Budget, unknown_state: State) -> None:
    has_room = shutil.disk_usage(damaged).free > damaged.stat().st_size + 2 * budget.checkpoint
    with closing(files.connect(draft, budget)) as new:
        new.execute("PRAGMA synchronous = NORMAL")
        with closing(files.open_for_reading(damaged)) as old:
            _copy(old, new, with_history=has_room)
        files.create_if_empty(new)
        migrations.migrate(new)
        repair.repair(new, unknown_state)


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, *, with_history: bool) -> None:
    try:
        old.execute("PRAGMA writable_schema = ON")  # Lets a file that was cut short be read.
        [(version,)] = old.execute("PRAGMA user_version")
        objects = old.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL"
        ).fetchall()
    except _DAMAGE:
        return  # Without its first pages, nothing in the file can be found.
    new.executescript(f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version};")
    unwanted = set() if with_history else _delivered_chunks(old)
    for _, _, statement in objects:
        new.execute(statement)
    for table in [name for kind, name, _ in objects if kind == "table"]:
        for rows in _readable_rows(old, table):
            if table in ("chunks", "payloads"):
                rows = [row for row in rows if row[0] not in unwanted]
            with new:
                new.execute("BEGIN")
                for row in rows:
                    marks = ", ".join("?" * len(row))
                    new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)


def _delivered_chunks(db: sqlite3.Connection) -> set[int]:
    query = "SELECT chunk FROM deliveries GROUP BY 1 HAVING min(state IN ('exported', 'local'))"
    with suppress(*_DAMAGE):
        return {chunk for (chunk,) in db.execute(query)}
    return set()


def _readable_rows(db: sqlite3.Connection, table: str) -> Iterator[list[tuple[Any, ...]]]:
    """Steps over a bad page by asking for each later row in turn, then in growing strides."""
    query = f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?"
    last, limit, misses = 0, 1, 0
    while last < _LAST_ROWID:
        try:
            rows = db.execute(query, (last, limit)).fetchall()
        except _DAMAGE:
            if limit == 1:
                misses += 1
                last += 1 + max(misses - _MISSES_ONE_BY_ONE, 0) ** 2
            limit = 1
            continue
        if not rows:
            return
        yield [row[1:] for row in rows]
        last, limit, misses = max(rows[-1][0], last + 1), min(2 * limit, _MAX_ROWS_AT_ONCE), 0
