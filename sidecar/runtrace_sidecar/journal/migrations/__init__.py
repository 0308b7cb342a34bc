"""Brings a journal of an older format up to date, in place.

A migration is a series of small transactions, so it needs little room and may be killed at any
moment. The first one raises the file's version, which keeps older releases away from a file that
is half done, and notes in the table `migrating` that the migration must be carried on.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from runtrace.contract.logs import logger
from runtrace_sidecar.journal.migrations import to_format_2
from runtrace_sidecar.journal.schema import FORMAT_VERSION


class Migration(Protocol):
    def begin(self, db: sqlite3.Connection) -> None: ...

    def step(self, db: sqlite3.Connection) -> bool:
        """Do a small share of the work. False once there is none left."""

    def finish(self, db: sqlite3.Connection) -> None: ...


_BY_RESULT: dict[int, Migration] = {2: to_format_2}


def migrate(db: sqlite3.Connection) -> None:
    [(version,)] = db.execute("PRAGMA user_version")
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'migrating'").fetchall():
        _carry_on(db, version)
    for result in range(version + 1, FORMAT_VERSION + 1):
        with _transaction(db):
            db.execute(f"PRAGMA user_version = {result}")
            db.execute("CREATE TABLE migrating (unused)")
            _BY_RESULT[result].begin(db)
        _carry_on(db, result)


def _carry_on(db: sqlite3.Connection, result: int) -> None:
    logger.info("migrating the journal to format %d; it is safe to stop meanwhile", result)
    migration, has_more = _BY_RESULT[result], True
    while has_more:
        with _transaction(db):
            has_more = migration.step(db)
    with _transaction(db):
        migration.finish(db)
        db.execute("DROP TABLE migrating")


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield
