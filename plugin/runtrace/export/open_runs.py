"""The runs that have more to send, and when their next parts are due.

Invariants:
- A run is in `_open` from its start until its ending is queued.
- It is in `_followed` while it is open and has sent parts, or has ended and late work is unsent.
- `due_at` is never later than the next part, and is infinite only if there is no run in either.
"""

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Protocol

from msgspec import Struct

from runtrace.recorder import parts
from runtrace.recorder.host_safety import locked, reraise_if_hosts
from runtrace.recorder.spans import Run

PART_SECONDS = 2
MAX_OPEN_RUNS = 100_000
_TICK_SECONDS = 0.5
"""Parts that are due within this time of each other share a wake-up and a request."""


class Owner(Protocol):
    def send(self, run: Run, *, shows_progress: bool = False) -> None: ...


class Watched(Struct):
    owner: Owner
    due_at: float


class OpenRuns:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.due_at = inf
        self._wake = wake
        self._open: dict[Run, Watched] = {}
        self._followed: dict[Run, Watched] = {}

    def count(self, owner: Owner | None = None) -> int:
        if not owner:
            return len(self._open)
        return sum(each.owner is owner for each in list(self._open.values()))

    def add(self, run: Run, owner: Owner) -> None:
        try:
            self._watch(self._open, run, Watched(owner, monotonic() + PART_SECONDS))
        except BaseException:  # From a signal handler: the host never gets this run.
            self._open.pop(run, None)
            raise

    def forget(self, run: Run) -> None:
        self._open.pop(run, None)

    def follow(self, run: Run, owner: Owner) -> None:
        if run not in self._followed:
            watched = self._open.get(run) or Watched(owner, monotonic() + PART_SECONDS)
            self._watch(self._followed, run, watched)

    def _watch(self, runs: dict[Run, Watched], run: Run, watched: Watched) -> None:
        runs[run] = watched
        if watched.due_at < self.due_at:
            self.due_at = watched.due_at
            self._wake()
        if len(runs) > MAX_OPEN_RUNS:
            try:
                oldest = next(iter(runs))
            except RuntimeError as error:  # Another thread is at it.
                return reraise_if_hosts(error)
            parts.abandon(oldest)
        return None

    def after_sending(self, run: Run, owner: Owner) -> None:
        if parts.has_sent_ending(run):
            self._open.pop(run, None)
            self._followed.pop(run, None)
        if parts.has_more_parts(run):
            self.follow(run, owner)

    def send_due_parts(self) -> None:
        now = monotonic()
        if now < self.due_at:
            return
        self.due_at = soonest = inf  # First, so that a run that starts meanwhile sets it again.
        for run, watched in (self._followed | self._open).items():
            if watched.due_at <= now:
                watched.due_at = now + PART_SECONDS
                watched.owner.send(run, shows_progress=True)
            soonest = min(soonest, watched.due_at)
        with locked():
            self.due_at = min(self.due_at, max(soonest, now + _TICK_SECONDS))

    def send_ended_spans(self, owner: Owner) -> None:
        """Of runs that are already going in parts, for a flush."""
        for run, watched in self._followed.copy().items():
            if watched.owner is owner:
                owner.send(run)

    def abandon(self, owner: Owner | None = None) -> None:
        for run, watched in reversed((self._followed | self._open).items()):
            if not owner or watched.owner is owner:
                parts.abandon(run)
                watched.owner.send(run)

    def leave_to_parent_process(self) -> None:
        for run in self._followed | self._open:
            parts.leave_to_parent_process(run)
        self._open, self._followed = {}, {}
