"""Decides when to call the sidecar. The plugins of a process with equal settings share one.

Its scheduler thread never blocks, so parts are spooled on time even while a call hangs.

Invariants:
- `_send_at` is when the next request is due: for what waits, for the report, or as a heartbeat.
- Whoever makes something due earlier wakes the scheduler. Nothing else does.
- While the sidecar is away, one call at a time tries it.
- When no plugin is left, it closes as soon as that costs no run.
"""

import queue
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from runtrace.contract.limits import MIB
from runtrace.contract.logs import logger
from runtrace.export.accounts import Account, DeferredLog, Ledger
from runtrace.export.delivery import HEARTBEAT_SECONDS, Delivery
from runtrace.export.open_runs import OpenRuns
from runtrace.export.queue import Batch, ExportQueue, Limits
from runtrace.export.spool import Spool
from runtrace.export.threads import Callers, Channel, Job, new_thread
from runtrace.export.transport import Target
from runtrace.recorder import host_safety
from runtrace.recorder.host_safety import locked, wait_unlocked
from runtrace.recorder.known_policy import KnownPolicy
from runtrace.recorder.parts import Encoded

LINGER_SECONDS = 2
"""How long a run may wait for others, if the sidecar would sweep it up should we die."""
PACE_SECONDS = 0.1
"""Otherwise a run goes at once, but this long after the last request, so that batches form."""
SWEEP_SECONDS = 2
GOODBYE_SECONDS = 0.5
_UNDECIDED_BYTES = 8 * MIB


@dataclass(frozen=True)
class Settings:
    target: Target
    service: str
    limits: Limits
    spool_name: str = ""
    """The destination's folder, or "" for no spool."""
    spool_root: Path | None = None
    """None is the default one."""


class Exporter:
    def __init__(
        self,
        settings: Settings,
        connect: Callable[[], Channel],
        is_crowded: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_crowded` says that the process has too many exporters to keep an unused one."""
        limits, service = settings.limits, settings.service
        self.forks = host_safety.forks
        self.log = log = DeferredLog()
        self.ledger = Ledger(log)
        self.spool = None
        if name := settings.spool_name:
            self.spool = Spool(settings.spool_root, name, service, limits.max_queued_bytes, log)
        self.queue = ExportQueue(limits, self.spool, self.ledger)
        self.open_runs = OpenRuns(self._wake)
        self._callers = Callers([connect() for _ in range(limits.concurrency)], self._after_call)
        room = min(_UNDECIDED_BYTES, limits.max_queued_bytes)
        self.known_policy = KnownPolicy(room, self._has_hung_up, self._send_soon)
        count_open = self.open_runs.count
        self.delivery = Delivery(
            service, self.queue, self.spool, self.ledger, self.known_policy, log, count_open
        )
        self._is_crowded = is_crowded
        # Not conditions, whose Python code a signal handler's exception could leave half done.
        self._wakeups = queue.SimpleQueue[object]()
        self._waiters: set[queue.SimpleQueue[None]] = set()
        self._users: set[weakref.ref[object]] = set()
        self._scheduler = new_thread(self._schedule)
        self._send_at = 0.0  # At once, to learn the sidecar's policy.
        self._sent_at = self._called_at = -inf
        self._knows_of_full_batch = False
        self._sweeps = 0
        self._left_in_spool: int | None = None
        """From the close until it is logged."""
        self._is_started = self._has_ended = False

    def start(self) -> None:
        """Raises RuntimeError if no thread can be started. The spool works all the same."""
        with locked():
            if self._is_started or self.queue.is_closed:
                return
            try:
                self._is_started = True
                if self.spool:
                    self.spool.prepare()
                self._callers.start()
                self._scheduler.start()
            except BaseException:
                self._is_started = self._scheduler.ident is not None
                raise

    def add_user(self, user: object) -> None:
        # The callback is C code. In Python code, a signal handler's exception would be lost.
        self._users.add(weakref.ref(user, self._wakeups.put))

    def remove_user(self, user: object, account: Account) -> None:
        """Close, unless another plugin still needs this."""
        with locked():
            self._users = {each for each in self._users if each() not in (None, user)}
            is_needed = self._users or self.queue.held_records > account.held_records
            if not is_needed:
                self.begin_closing()
        self.log.emit()
        if is_needed:
            self._wake()
        else:
            self.finish_closing(monotonic() + GOODBYE_SECONDS)

    # The host's side

    def put(self, encoded: Encoded, account: Account) -> None:
        """Call it with the lock, and `log.emit` afterwards."""
        version = self.ledger.version
        entry = self.queue.put(encoded, account, self.delivery.contact == "away")
        if self.ledger.version != version:
            self.delivery.save_losses()
        if self.queue.is_closed:
            if self.spool:
                self.spool.give_up_files()
        elif entry and self.delivery.is_swept and entry.is_safe and encoded.is_run:
            self._send_by(monotonic() + LINGER_SECONDS)
        else:
            self._send_soon()
        if not self._knows_of_full_batch and self.queue.has_full_batch:
            self._knows_of_full_batch = True
            self._wake()

    def fault(self, account: Account, error: Exception) -> None:
        with locked():
            self.ledger.fault(account, host_safety.describe(error))
            self._send_soon()
        self.log.emit()

    def hurry(self) -> None:
        with locked():
            if self.queue.held_records or self.ledger.has_news:
                self.delivery.retry_at = 0.0
                if self.queue.has_waiting or self.ledger.has_news:
                    self._send_at = 0.0
                self._wake()

    def delivered(self, account: Account | None) -> Callable[[], bool]:
        """Makes a test of whether the sidecar has all that has ended or been lost until now."""
        number, version = self.queue.last_number, self.ledger.version
        return lambda: (
            self.queue.is_closed
            or (
                self.ledger.acknowledged_version >= version
                and not self.queue.holds(account, number)
            )
        )

    def sweep(self, deadline: float) -> None:
        """A short script lives for no heartbeat, so it does its share when it flushes or exits."""
        if (sweeper := self.delivery.sweeper) and not self.queue.is_closed:
            self.delivery.look_for_stale_files()
            if sweeper.stale:
                self._wake()
            self.wait_until(lambda: not (sweeper.stale or self._sweeps), deadline)

    def wait_until(self, condition: Callable[[], bool], deadline: float) -> bool:
        """The condition is tested with the lock, now and after each call."""
        changes = queue.SimpleQueue[None]()
        try:
            self._waiters.add(changes)
            while True:
                with locked():
                    if condition():
                        return True
                if (time_left := deadline - monotonic()) <= 0:
                    return False
                wait_unlocked(partial(_get, changes, time_left))
        finally:
            self._waiters.discard(changes)

    def _send_soon(self) -> None:
        self._send_by(self._sent_at + PACE_SECONDS)

    def _send_by(self, moment: float) -> None:
        if moment < self._send_at:
            self._send_at = moment
            self._wakeups.put(None)

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _has_hung_up(self) -> bool:
        return any(channel.has_hung_up() for channel in self._callers.channels)

    # The scheduler's side

    def _schedule(self) -> None:
        while not self.queue.is_closed:
            self.open_runs.send_due_parts()
            with locked():
                job = None if self._close_if_unused() else self._next_job()
                wake_at = min(self._next_call_at(), self.open_runs.due_at)
            if job:
                self._callers.submit(job)
            elif not self.queue.is_closed:
                woken_by = _get(self._wakeups, wake_at - monotonic())
                with locked():
                    self._users.discard(woken_by)  # If it is a plugin that has been collected.
        self._say_goodbye()

    def _next_call_at(self) -> float:
        delivery = self.delivery
        most = 1 if delivery.contact == "away" else len(self._callers.channels)
        if self._callers.busy >= most:
            return inf
        has_stale_file = delivery.sweeper and delivery.sweeper.stale and not self._sweeps
        if self.queue.has_retry or self.queue.has_full_batch or has_stale_file:
            return delivery.retry_at
        # Only a slow call is worth overtaking, which costs a connection and the order of arrival.
        overtake_at = self._called_at + PACE_SECONDS if self._callers.busy else 0
        return max(delivery.retry_at, self._send_at, overtake_at)

    def _next_job(self) -> Job | None:
        now, delivery = monotonic(), self.delivery
        if now < self._next_call_at():
            return None
        batch, self._called_at = self.queue.take_retry(), now
        if not batch and (now >= self._send_at or self.queue.has_full_batch):
            batch, self._knows_of_full_batch = self.queue.take(), False
            if batch.entries:
                self._sent_at = now
            if not self.queue.has_waiting:
                self._send_at = now + HEARTBEAT_SECONDS
        if batch:
            return partial(self._call, partial(delivery.send_batch, batch))
        assert delivery.sweeper
        self._sweeps += 1
        return partial(self._sweep_file, delivery.sweeper.stale.popleft())

    def _sweep_file(self, path: Path, channel: Channel) -> None:
        try:
            self._call(partial(self.delivery.send_stale_file, path), channel)
        finally:
            with locked():
                self._sweeps -= 1

    def _call(self, job: Job, channel: Channel) -> None:
        job(channel)
        with locked():
            if self.ledger.has_news:
                self._send_by(monotonic() + PACE_SECONDS)
        self._tell_waiters()
        self.log.emit()

    def _after_call(self) -> None:
        self._tell_waiters()
        self._wake()

    def _tell_waiters(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    # Closing

    def _close_if_unused(self) -> bool:
        if self._users or self.open_runs.count() or self._callers.busy:
            return False
        is_drained = not (self.queue.held_records or self.ledger.has_news)
        if not self._is_crowded():  # The next plugin may want it, so it stays for a while.
            should_close = is_drained and monotonic() >= self._send_at
        else:
            should_close = is_drained or self.delivery.contact == "away"
            self._send_at = 0.0
        if should_close:
            self.begin_closing()
        return should_close

    def begin_closing(self) -> None:
        """Leave to the spool, or drop, what has not been acknowledged."""
        with locked():
            if self.queue.is_closed:
                return
            self._users.clear()  # Under gevent 24, their callbacks fail as Python exits.
            was_holding = self.queue.held_records
            self._left_in_spool = self.queue.close()
            self.delivery.save_losses()
            if self.spool:
                self.spool.give_up_files()
            for channel in self._callers.channels if was_holding else ():
                channel.hang_up()
        self._tell_waiters()
        self._wake()

    def _say_goodbye(self) -> None:
        """It has one try."""
        deadline = monotonic() + GOODBYE_SECONDS
        is_idle = self.wait_until(lambda: not self._callers.busy, deadline)
        if is_idle and (self.delivery.contact == "answers" or self.ledger.has_news):
            self._callers.submit(partial(self.delivery.send_batch, Batch([])))
            self.wait_until(lambda: not self._callers.busy, deadline)
        self._callers.stop()
        self._log_what_is_left()
        self._has_ended = True
        self._tell_waiters()

    def finish_closing(self, deadline: float) -> None:
        if self._is_started:
            self.wait_until(lambda: self._has_ended, deadline)
        self._log_what_is_left()

    def _log_what_is_left(self) -> None:
        with locked():
            spooled, self._left_in_spool = self._left_in_spool, None
        if spooled:
            logger.warning("runtrace: %d run(s) wait in the spool for the sidecar", spooled)
        if spooled is not None and self.ledger.has_unreported_losses:
            losses = self.ledger.describe_losses()
            logger.warning("runtrace: the sidecar has not heard of all lost runs: %s", losses)

    def leave_to_parent_process(self) -> None:
        self._users.clear()
        self.open_runs.leave_to_parent_process()
        if self.spool:
            self.spool.close_files()
        for channel in self._callers.channels:
            channel.close()


def _get(events: "queue.SimpleQueue[object] | queue.SimpleQueue[None]", seconds: float) -> object:
    try:
        return events.get(timeout=min(max(seconds, 0), 3600))
    except queue.Empty:
        return None
