"""Keeps the counters of delivery and loss, which survive a restart.

Invariants:
- Changes collect in a draft. It is written in the same commit as what it counts, and published in
  one step, so a scrape never sees half of a change.
- What is published but could not be written stays unsaved, and rides with the next commit.
- Only the holder of the database's lock may change a ledger. Anyone may read `published`.
"""

import json
import math
import sqlite3
import time

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from runtrace.contract.labels import IDLE_SECONDS, OVERFLOW, label
from runtrace.contract.refusals import LossKind
from runtrace_sidecar.journal.counters import Amount, Counters, Flow, Key
from runtrace_sidecar.journal.schema import State

MAX_SERVICES = 128
_NOT_STORED = ("held", "service")  # Found again at start-up.


class Ledger:
    def __init__(self, db: sqlite3.Connection, max_marks: int) -> None:
        self.published = Counters({})
        self._max_marks = max_marks
        self._marks: dict[Key, float] = {}  # The one heard of longest ago comes first.
        # In both, None deletes.
        self._unsaved: dict[Key, float | None] = {}
        self._draft: dict[Key, float | None] = {
            Key.from_text(key): value
            for key, value in db.execute("SELECT key, value FROM counters ORDER BY rowid")
        }
        for state, runs, spans, size in db.execute(
            "SELECT state, sum(runs), sum(spans), sum(size) FROM deliveries GROUP BY state"
        ):
            self.hold(state, Amount(runs, spans, size))
        self.publish(saved=True)
        self._seen_at = dict.fromkeys(self.published.services(), -math.inf)

    # Counting

    def _get(self, key: Key) -> float:
        return self._draft.get(key, self.published.values.get(key)) or 0

    def _add(self, key: Key, rise: float) -> None:
        if rise:
            self._draft[key] = self._get(key) + rise

    def count(self, flow: Flow, amount: Amount) -> None:
        self._add(Key(flow, "runs"), amount.runs)
        self._add(Key(flow, "spans"), amount.spans)

    def count_reported(self, name: str, service: str, rise: int) -> None:
        self._add(Key(name, service=service), rise)

    def hold(self, state: State, amount: Amount) -> None:
        """Track what the journal holds in each delivery state. A negative amount releases."""
        self._add(Key("held", "runs", state=state), amount.runs)
        self._add(Key("held", "spans", state=state), amount.spans)
        self._add(Key("held", "bytes", state=state), amount.size)

    def move(self, amount: Amount, source: State, target: State) -> None:
        self.hold(source, -amount)
        self.hold(target, amount)

    def lose(self, kind: LossKind, service: str, amount: Amount) -> None:
        if amount.runs or amount.spans:
            service = self.service(service)
            self._add(Key("lost", "runs", service, loss=kind), amount.runs)
            self._add(Key("lost", "spans", service, loss=kind), amount.spans)
            self._draft[Key("last_loss", service=service, loss=kind)] = time.time()

    def count_lost_with_host(self, service: str, runs: int) -> None:
        if runs:
            self._add(Key("lost_with_host", service=service), runs)
            self._draft[Key("last_host_loss", service=service)] = time.time()

    def note_damage(self, unreadable_runs: int) -> None:
        self._add(Key("unreadable"), unreadable_runs)
        self._draft[Key("last_damage")] = time.time()

    def advance(self, count: int, *source: str) -> int:
        """How far a client's cumulative count has risen since it was last seen."""
        if not count:
            return 0
        # Hashed, so that it is short whatever the client sends.
        key = Key("mark", source=xxh3_64_hexdigest(json.dumps(source).encode()))
        if key in self._marks:
            self._marks[key] = self._marks.pop(key)
        rise = count - (self._draft.get(key) or self._marks.get(key, 0))
        if rise <= 0:
            return 0
        self._draft[key] = count
        return int(rise)

    # Service labels

    def service(self, name: str) -> str:
        """The label of a service, whose loss series exist from now on."""
        name, now = label(name), time.monotonic()
        if name not in self._seen_at and len(self._seen_at) >= MAX_SERVICES:
            idlest = min(self._seen_at.keys() - {OVERFLOW}, key=self._seen_at.__getitem__)
            if now - self._seen_at[idlest] > IDLE_SECONDS:
                self._retire(idlest)
            else:
                name = OVERFLOW
        self._seen_at[name] = now
        if not self._get(key := Key("service", service=name)):
            self._draft[key] = 1
        return name

    def _retire(self, service: str) -> None:
        """Its counts go to the overflow label, so that the sums still balance."""
        del self._seen_at[service]
        for key in [
            key for key in {*self.published.values, *self._draft} if key.service == service
        ]:
            value, heir = self._get(key), replace(key, service=OVERFLOW)
            self._draft[key] = None
            if key.name.startswith("last_"):
                self._draft[heir] = max(value, self._get(heir))
            elif key.name != "service":
                self._add(heir, value)

    # Saving

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def write(self, db: sqlite3.Connection) -> None:
        for key, value in self._to_save().items():
            if value is None:
                db.execute("DELETE FROM counters WHERE key = ?", (key.as_text(),))
            else:
                db.execute("REPLACE INTO counters VALUES (?, ?)", (key.as_text(), float(value)))

    def _to_save(self) -> dict[Key, float | None]:
        return self._unsaved | {k: v for k, v in self._draft.items() if k.name not in _NOT_STORED}

    def publish(self, *, saved: bool) -> None:
        self._unsaved = {} if saved else self._to_save()
        if not self._draft:
            return
        values = dict(self.published.values)
        for key, value in self._draft.items():
            if value is None:
                values.pop(key, None)
            else:
                (self._marks if key.name == "mark" else values)[key] = value
        self.published = Counters(values)
        self.discard()
        while len(self._marks) > self._max_marks:
            oldest = next(iter(self._marks))
            del self._marks[oldest]
            self._unsaved[oldest] = None

    def discard(self) -> None:
        self._draft = {}
