"""Decides what goes to the backend next, and what each answer means for the runs in it.

Invariants:
- A refusal is blamed on a parcel only if it was refused before, and other requests passed in
  between. It is then halved, until the entry at fault stands alone.
- That entry fails if the answer is "bad data" and a request that went out afterwards passes. On any
  other answer it is set aside: still pending, tried again in rounds, and in no other's way.
- In an outage one request goes out at a time. These probes take turns among the oldest runs, the
  newest and those refused before, so that no run can keep the rest from healing.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.exporter.health import MAX_IN_FLIGHT, MAX_REQUEST_BYTES, Health
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.exporter.parcels import Outcome, Parcel
from runtrace_sidecar.journal.deliveries import Deliveries

_PARCELS_TO_ROTATE = 64
_MAX_HELD_ROWS = 2000
_ASIDE_GAP, _FIRST_ASIDE_PAUSE, _MAX_ASIDE_PAUSE = 0.05, 1.0, 30.0


class _Accused(NamedTuple):
    parcel: Parcel
    refusal: Refusal
    at: float


class Schedule:
    """Used by one thread. Times are monotonic."""

    def __init__(self, deliveries: Deliveries, health: Health) -> None:
        self.in_flight: set[Parcel] = set()
        self._deliveries = deliveries
        self._health = health
        self._refused = deque[Parcel]()
        self._accused: list[_Accused] = []
        self._wants_probe = False
        self._sources = deque[Callable[[], Parcel | None]](
            [self._oldest, self._again, self._newest]
        )
        self._aside: Parcel | None = None
        """The one that is in flight."""
        self._aside_after, self._aside_due, self._aside_pause = 0, 0.0, _FIRST_ASIDE_PAUSE
        self._log = ThrottledLog()

    # What goes next

    def next(self, now: float) -> Parcel | None:
        health, parcel = self._health, None
        others = self.in_flight - {self._aside}
        wants_probe = self._wants_probe and not others
        has_room = len(others) < health.in_flight_limit and self._has_memory()
        if has_room and now >= health.paused_until and not (wants_probe and health.outage):
            parcel = self._next_in_turn()
        if wants_probe and not parcel:
            parcel, self._wants_probe = Parcel([]), False
        if not parcel and now >= self.aside_due() and self._has_memory():
            parcel = self._aside = self._next_aside(now)
        if parcel:
            parcel.sent_at, parcel.passes_at_sending = now, health.passes
            self.in_flight.add(parcel)
        return parcel

    def _has_memory(self) -> bool:
        held = sum(row.length for parcel in self.in_flight for row in parcel.rows)
        return held < MAX_IN_FLIGHT * MAX_REQUEST_BYTES

    def aside_due(self) -> float:
        return math.inf if self._aside or self._health.outage else self._aside_due

    def _next_in_turn(self) -> Parcel | None:
        for _ in range(len(self._sources)):
            source = self._sources[0]
            self._sources.rotate(-1)
            if parcel := source():
                return parcel
        return None

    def _held(self) -> set[int]:
        parcels = (*self.in_flight, *self._refused, *(each.parcel for each in self._accused))
        return {row.id for parcel in parcels for row in parcel.rows}

    def _oldest(self) -> Parcel | None:
        rows, is_full = self._deliveries.untried(self._health.request_bytes, self._held())
        # While one request is under way, what comes in gathers into the next.
        is_busy = any(each.rows and each.passes_at_refusal is None for each in self.in_flight)
        return Parcel(rows) if rows and (is_full or not is_busy) else None

    def _newest(self) -> Parcel | None:
        rows = self._health.outage and self._deliveries.untried(0, self._held(), newest=True).rows
        return Parcel(rows) if rows else None

    def _again(self) -> Parcel | None:
        return self._refused.popleft() if self._refused else None

    def _next_aside(self, now: float) -> Parcel | None:
        if row := self._deliveries.next_set_aside(self._aside_after, self._held()):
            self._aside_after = row.id
            return Parcel([row], passes_at_refusal=-1)
        self._aside_due = now + self._aside_pause if self._aside_after else math.inf
        self._aside_after, self._aside_pause = 0, min(2 * self._aside_pause, _MAX_ASIDE_PAUSE)
        return None

    # What an answer means

    def release(self, parcel: Parcel) -> None:
        """It was not sent after all."""
        self.in_flight.discard(parcel)
        if parcel is self._aside:
            self._aside = None

    def record(self, parcel: Parcel, outcome: Outcome, now: float) -> None:
        was_aside, refusal = parcel is self._aside, outcome.refusal
        self.release(parcel)
        parcel.sent = outcome.sent
        if refusal or outcome.refused_bytes:
            self._health.note_error(refusal or Refusal(Cause.TOO_LARGE), outcome.refused_bytes)
        if not refusal or refusal.cause is Cause.PARTIAL:
            self._passed(parcel, refusal)
        elif refusal.cause is Cause.TOO_LARGE and parcel.rows:
            self._too_large(parcel, refusal)
        elif was_aside and refusal.cause is not Cause.BAD_DATA:
            self._aside_due = now + max(_ASIDE_GAP, min(refusal.delay, _MAX_ASIDE_PAUSE))
        else:
            self._health.slow_down(refusal, parcel.sent_at, now)
            # Bad runs, with no others to send, look like an outage. The probe tells which it is.
            may_be_at_fault = parcel.was_blamed and self._health.outage and not refusal.delay
            self._wants_probe = bool(
                parcel.rows and (refusal.cause is Cause.BAD_DATA or may_be_at_fault)
            )
            if parcel.rows:
                self._refuse(parcel, refusal, now)
            else:  # The backend refuses even what is known to be good.
                for each in self._accused:
                    self._try_again(each.parcel)
                self._accused.clear()

    def _passed(self, parcel: Parcel, partial: Refusal | None) -> None:
        if self._health.outage:
            self._aside_due, self._aside_pause = 0, _FIRST_ASIDE_PAUSE
        self._health.note_pass(parcel.sent_at)
        if partial:
            self._fail(parcel, partial, "backend_partial")
        else:
            self._deliveries.settle(parcel.rows)
        for each in self._accused:
            if each.at <= parcel.sent_at:
                self._fail(each.parcel, each.refusal, "backend_rejected")
        self._accused = [each for each in self._accused if each.at > parcel.sent_at]
        self._wants_probe = bool(self._accused)

    def _too_large(self, parcel: Parcel, refusal: Refusal) -> None:
        if len(parcel.rows) == 1 and not parcel.in_pieces:
            self._refused.appendleft(replace(parcel, in_pieces=True))
        elif parcel.is_one_entry:
            self._fail(parcel, refusal, "too_large")
        else:
            self._refused.extendleft(reversed(self._halves(parcel)))

    def _refuse(self, parcel: Parcel, refusal: Refusal, now: float) -> None:
        earlier = parcel.passes_at_refusal
        others_passed = earlier is not None and parcel.passes_at_sending > earlier
        if not others_passed or self._health.outage:
            # With little else to rotate among, its halves are the next probes.
            is_split = not refusal.delay and len(self._refused) < _PARCELS_TO_ROTATE
            for each in self._halves(parcel) if is_split else [parcel]:
                self._try_again(each)
        elif not parcel.is_one_entry:
            self._refused += self._halves(replace(parcel, was_blamed=True))
        elif refusal.cause is Cause.BAD_DATA:
            self._accused.append(_Accused(parcel, refusal, now))
        else:
            self._deliveries.set_aside(parcel.rows[0])
            self._aside_pause = _FIRST_ASIDE_PAUSE
            self._aside_due = min(self._aside_due, now + _FIRST_ASIDE_PAUSE)
            self._log.warn("aside", f"a run is set aside and retried, since for it alone {refusal}")

    def _try_again(self, parcel: Parcel) -> None:
        parcel.passes_at_refusal = self._health.passes
        self._refused.append(parcel)
        # In a long outage, those refused longest ago count as untried again.
        while len(self._refused) > 1 and sum(len(p.rows) for p in self._refused) > _MAX_HELD_ROWS:
            self._refused.popleft()

    def _halves(self, parcel: Parcel) -> list[Parcel]:
        if middle := len(parcel.rows) // 2:
            return [
                replace(parcel, rows=rows) for rows in (parcel.rows[:middle], parcel.rows[middle:])
            ]
        with suppress(Unavailable):  # With the disk failing, it stays whole.
            if not parcel.is_one_entry:
                head, tail = self._deliveries.split(parcel.rows[0])
                rest = replace(parcel, rows=[tail], sent=max(parcel.sent - head.length, 0))
                if parcel.sent < head.length:
                    return [replace(parcel, rows=[head]), rest]
                self._deliveries.settle([head])
                return [rest]
        return [parcel]

    def _fail(self, parcel: Parcel, refusal: Refusal, reason: str) -> None:
        if not parcel.rows:
            return
        reason = "backend_partial" if parcel.sent else reason
        self._deliveries.settle(parcel.rows, reason)
        cure = "runtrace retry" + (" --all" if reason == "backend_partial" else "")
        spans = sum(row.spans for row in parcel.rows)
        self._log.warn(reason, f"{spans} span(s) failed: {refusal}. Then run `{cure}`")
