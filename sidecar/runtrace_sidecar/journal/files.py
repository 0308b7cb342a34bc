"""Opens and checks the journal's file."""

import fcntl
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import IO

from runtrace_sidecar.errors import UserError
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.schema import APPLICATION_ID, FORMAT_VERSION, PAGE_SIZE, TABLES

# How long a commit waits for another connection, such as a backup's.
_BUSY_SECONDS = 0.25


def lock_folder(folder: Path) -> IO[bytes]:
    """Create the data folder and hold it. The lock goes with the file, or with the process."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
    except OSError as error:
        raise UserError(
            f"cannot write to the data folder {folder}: {error.strerror}; choose another --data-dir"
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UserError(
            f"another sidecar is using {folder}; give each its own --data-dir"
        ) from None
    return lock


def open_for_reading(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def connect(path: Path, budget: Budget) -> sqlite3.Connection:
    path.touch(mode=0o600)
    db = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    db.executescript(
        f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL;"
        "PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;"
        "PRAGMA cache_size = -2048; PRAGMA temp_store = MEMORY;"
        # On macOS a plain fsync leaves the data in the drive's cache. Others ignore this.
        "PRAGMA fullfsync = ON;"
        f"PRAGMA wal_autocheckpoint = {budget.checkpoint // PAGE_SIZE};"
        f"PRAGMA journal_size_limit = {2 * budget.checkpoint};"
    )
    return db


def create_if_empty(db: sqlite3.Connection) -> None:
    if not db.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
        db.executescript(
            f"BEGIN; PRAGMA application_id = {APPLICATION_ID};"
            f"PRAGMA user_version = {FORMAT_VERSION}; {TABLES} COMMIT;"
        )


def replace_durably(source: Path, target: Path) -> None:
    _fsync(source)
    source.replace(target)
    _fsync(target.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damage_mark(path: Path) -> Path:
    """A file that tells the next start of damage, since its own quick check skips the indexes."""
    return path.with_name("needs-salvage")


def find_damage(path: Path) -> str | None:
    """What is wrong with the file, if anything. Raises UserError if it is not ours to open."""
    if damage_mark(path).exists():
        return "SQLite said so while it was in use"
    try:
        with closing(open_for_reading(path)) as db:
            _check_format(db, path)
            is_sound = db.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
    except sqlite3.Error as error:
        if is_damage(error):
            return str(error)
        raise UserError(f"cannot open the journal {path}: {error}") from None
    except UnicodeDecodeError:
        is_sound = False
    return None if is_sound else "it fails SQLite's integrity check"


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    [(application,)] = db.execute("PRAGMA application_id")
    [(version,)] = db.execute("PRAGMA user_version")
    if application != APPLICATION_ID:
        if application or db.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise UserError(
                f"{path} is not a runtrace journal. "
                "The file is untouched: move it aside, or choose another --data-dir"
            )
    elif version > FORMAT_VERSION:
        raise UserError(
            f"{path} has journal format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. The file is untouched: upgrade runtrace"
        )
