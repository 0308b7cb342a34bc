"""The journal's format, and opening a file safely."""

import fcntl
import sqlite3
import threading
from pathlib import Path
from typing import IO, Literal, NamedTuple

import zstandard

from runtrace_sidecar.errors import UserError

FILE_NAME = "journal.db"
FORMAT_VERSION = 1
PAGE_SIZE = 4096
_APPLICATION_ID = 0x52755472

State = Literal["pending", "exported", "local", "failed"]

# A batch is the runs numbered id .. id + runs - 1, whose spans lie end to end in its payload.
# `bytes` is the room that it takes on disk, and `otlp_bytes` its size once decompressed.
# Delivery state is kept per batch, so confirming a thousand runs changes one row.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, runs INTEGER NOT NULL, bytes INTEGER NOT NULL, service TEXT NOT NULL,
    otlp_bytes INTEGER NOT NULL, received_at REAL NOT NULL, state TEXT NOT NULL,
    reason TEXT NOT NULL
);
CREATE INDEX batches_by_state ON batches (state);
CREATE TABLE payloads (
    id INTEGER PRIMARY KEY, resource BLOB NOT NULL, scope BLOB NOT NULL, spans BLOB NOT NULL
);
CREATE TABLE runs (
    seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, started_at INTEGER, ended_at INTEGER,
    status TEXT, trace_id TEXT, kind TEXT, name TEXT, code TEXT, session_id TEXT, length INTEGER
);
CREATE TABLE ledger (key TEXT PRIMARY KEY, value REAL NOT NULL);
COMMIT;
"""

# A row of `runs` without `seq`. A plain tuple, and "" for an absent text, since sqlite3 binds
# those fastest.
RunRow = tuple[str, int, int, str, str, str, str, str, str, int]


class Damaged(Exception):
    pass


class Payload(NamedTuple):
    """An encoded Resource and InstrumentationScope, and entries of `ScopeSpans.spans`."""

    resource: bytes
    scope: bytes
    spans: bytes

    def pack(self) -> "Packed":
        # Spans repeat most of their bytes, so this costs less CPU than the writing that it saves.
        return self.resource, self.scope, _compressors.zstd.compress(self.spans)

    @classmethod
    def unpack(cls, packed: "Packed") -> "Payload":
        resource, scope, spans = packed
        try:
            return cls(resource, scope, _compressors.unzstd.decompress(spans))
        except (zstandard.ZstdError, MemoryError):
            raise Damaged("stored spans fail their checksum: the disk has damaged them") from None


Packed = tuple[bytes, bytes, bytes]
"""A row of `payloads` without `id`."""


class _Compressors(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdCompressor(level=-1, write_checksum=True)
        self.unzstd = zstandard.ZstdDecompressor()


_compressors = _Compressors()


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


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open or create the journal. A file that we cannot vouch for is left as it is."""
    try:
        path.touch(mode=0o600)
        is_new = not check(path)
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        db.executescript(
            f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA journal_mode = WAL;"
            "PRAGMA secure_delete = OFF; PRAGMA cache_size = -2048; PRAGMA temp_store = MEMORY;"
            + (_SCHEMA if is_new else "")
        )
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
        if application != _APPLICATION_ID:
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
