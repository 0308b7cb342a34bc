"""Fits a journal that was written under a higher --max-disk, in steps that need little room."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.journal import files
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.database import Database
from runtrace_sidecar.journal.eviction import Eviction
from runtrace_sidecar.journal.schema import PAGE_SIZE


def is_too_large(path: Path, budget: Budget) -> bool:
    return path.stat().st_size > budget.capacity * 1.05


def shrink(db: sqlite3.Connection, path: Path, budget: Budget) -> None:
    """Closes the connection, since the file may be replaced."""
    _evict_down(Database(path, db, budget), budget)
    _release_free_pages(db, path, budget)


def _evict_down(database: Database, budget: Budget) -> None:
    eviction, has_more = Eviction(database, budget), True
    with suppress(Unavailable):
        while has_more and (used := eviction.used_bytes()) > budget.capacity:
            with database.transaction(fsync=False):
                has_more = eviction.evict(max(used - 8 * budget.checkpoint, budget.capacity))


def _release_free_pages(db: sqlite3.Connection, path: Path, budget: Budget) -> None:
    compact = path.with_name("compacting.db")
    compact.unlink(missing_ok=True)
    is_copied = False
    with suppress(sqlite3.Error):  # It then stays as large as it is.
        if db.execute("PRAGMA auto_vacuum").fetchone() != (0,):
            while db.execute("PRAGMA freelist_count").fetchone() != (0,):
                db.executescript(f"PRAGMA incremental_vacuum({budget.checkpoint // PAGE_SIZE})")
        else:
            # A file that format 1 created cannot shrink in place, but its copy can.
            compact.touch(mode=0o600)
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("VACUUM INTO ?", (str(compact),))
            is_copied = True
        is_copied &= db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
    db.close()
    if is_copied:
        files.replace_durably(compact, path)
    compact.unlink(missing_ok=True)
