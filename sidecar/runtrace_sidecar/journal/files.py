"""Opens the journal's file. One that we cannot vouch for is left as it is."""

import fcntl
import sqlite3
from pathlib import Path
from typing import IO

from runtrace_sidecar.errors import UserError
from runtrace_sidecar.journal import migrations
from runtrace_sidecar.journal.budget import Budget
from runtrace_sidecar.journal.schema import APPLICATION_ID, FORMAT_VERSION, PAGE_SIZE, TABLES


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


def open_for_writing(path: Path, budget: Budget) -> sqlite3.Connection:
    """Open the journal, creating or migrating it if need be."""
    try:
        path.touch(mode=0o600)
        is_new = not check(path)
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        db.executescript(
            f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA journal_mode = WAL;"
            "PRAGMA secure_delete = OFF; PRAGMA cache_size = -2048; PRAGMA temp_store = MEMORY;"
            # On macOS a plain fsync leaves the data in the drive's cache. Others ignore this.
            "PRAGMA fullfsync = ON;"
            f"PRAGMA wal_autocheckpoint = {budget.checkpoint // PAGE_SIZE};"
            f"PRAGMA journal_size_limit = {2 * budget.checkpoint};"
        )
        if is_new:
            db.executescript(
                f"BEGIN; PRAGMA application_id = {APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; {TABLES} COMMIT;"
            )
        migrations.migrate(db)
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"cannot write the journal {path}: {error}") from None
    return db


def check(path: Path) -> bool:
    """Whether the file holds a journal yet. Raises if it holds anything but a sound one of ours."""
    kept = "The file is untouched: move it aside, or choose another --data-dir"
    db = open_for_reading(path)
    try:
        [(application, version, tables)] = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or tables):
            return False
        if application != APPLICATION_ID:
            raise UserError(f"{path} is not a runtrace journal. {kept}")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has journal format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. The file is untouched: upgrade runtrace"
            )
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot open the journal {path}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise UserError(f"the journal {path} is damaged ({error}). {kept}") from None
    finally:
        db.close()
    return True
