"""The counters that survive a restart.

Changes collect in a draft. The journal writes the draft in the same commit as what it counts,
and publishes it in one step, so a scrape never sees half of a change. What is published but
could not be written stays `unsaved` and rides with the next commit.

Only the holder of the journal's lock may change a ledger. Anyone may call `snapshot`.
"""

import json
import sqlite3
import time

from xxhash import xxh3_64_hexdigest

from runtrace.contract.labels import OVERFLOW, label
from runtrace_sidecar.journal.schema import State

Key = tuple[str, ...]

MAX_SERVICES = 64
_MARK = "mark"
_DERIVED = ("runs", "bytes")  # Recounted from the batches at start-up.


class Ledger:
    def __init__(self, db: sqlite3.Connection, max_marks: int) -> None:
        self._max_marks = max_marks
        self._totals: dict[Key, float] = {}
        self._marks: dict[Key, float] = {}  # The one heard of longest ago comes first.
        self._services: set[str] = set()
        self._unsaved: dict[Key, float | None] = {}
        self._draft: dict[Key, float] = {
            tuple(json.loads(key)): value
            for key, value in db.execute("SELECT key, value FROM ledger ORDER BY rowid")
        }
        for state, runs, size in db.execute(
            "SELECT state, sum(runs), sum(bytes) FROM batches GROUP BY state"
        ):
            self.hold(state, runs, size)
        for key in [key for key in self._draft if key[0] == "loss"]:
            self.service(key[2])
        self.publish(saved=True)

    def snapshot(self) -> dict[Key, float]:
        return self._totals.copy()

    def get(self, *key: str) -> float:
        return self._draft.get(key, self._totals.get(key, 0))

    def add(self, amount: float, *key: str) -> None:
        if amount:
            self._draft[key] = self.get(*key) + amount

    def hold(self, state: State, runs: int, size: int) -> None:
        """Track what the journal holds in each delivery state. Negative amounts release."""
        self.add(runs, "runs", state)
        self.add(size, "bytes", state)

    def lose(self, count: float, outcome: str, service: str, stage: str, reason: str) -> None:
        if count:
            labels = (outcome, self.service(service), stage, reason)
            self.add(count, "loss", *labels)
            self._draft["last_loss", *labels] = time.time()

    def service(self, name: str) -> str:
        """The label of a service, whose loss series exist from now on."""
        name = label(name)
        if name not in self._services:
            if len(self._services) >= MAX_SERVICES:
                name = OVERFLOW
            self._services.add(name)
            self._totals["service", name] = 1
        return name

    def advance(self, count: int, *source: str) -> float:
        """How far a client's cumulative count has risen since it was last seen."""
        if not count:
            return 0
        key = (_MARK, xxh3_64_hexdigest(json.dumps(source).encode()))  # Short, whatever they send.
        if key in self._marks:
            self._marks[key] = self._marks.pop(key)
        rise = count - self._draft.get(key, self._marks.get(key, 0))
        if rise <= 0:
            return 0
        self._draft[key] = count
        return rise

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def write(self, db: sqlite3.Connection) -> None:
        for key, value in (self._unsaved | self._stored_draft()).items():
            if value is None:
                db.execute("DELETE FROM ledger WHERE key = ?", (json.dumps(key),))
            else:
                db.execute("REPLACE INTO ledger VALUES (?, ?)", (json.dumps(key), float(value)))

    def _stored_draft(self) -> dict[Key, float]:
        return {key: value for key, value in self._draft.items() if key[0] not in _DERIVED}

    def publish(self, *, saved: bool) -> None:
        self._unsaved = {} if saved else self._unsaved | self._stored_draft()
        self._marks.update({k: v for k, v in self._draft.items() if k[0] == _MARK})
        self._totals.update({k: v for k, v in self._draft.items() if k[0] != _MARK})
        self.discard()
        while len(self._marks) > self._max_marks:
            oldest = next(iter(self._marks))
            del self._marks[oldest]
            self._unsaved[oldest] = None

    def discard(self) -> None:
        self._draft = {}
