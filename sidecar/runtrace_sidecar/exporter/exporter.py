"""Sends what the schedule says, until each pending run is confirmed or has failed.

One thread keeps the schedule and the journal. Each parcel in flight has a thread of its own, which
only talks to the backend, and which a stop need not wait for.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from runtrace.contract.logs import ThrottledLog
from runtrace_sidecar.exporter import parcels
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.health import Health
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.exporter.parcels import Outcome, Parcel, Transport
from runtrace_sidecar.exporter.schedule import Schedule
from runtrace_sidecar.journal.chunks import Payload
from runtrace_sidecar.journal.journal import Journal

_IDLE_SECONDS = 5
_PAUSE_AFTER_A_FAULT = 1


def connect(backend: Backend) -> Transport:
    # Imported here so that only one of the two clients takes up memory.
    if backend.protocol == "grpc":
        from runtrace_sidecar.exporter.over_grpc import GrpcTransport

        return GrpcTransport(backend)
    from runtrace_sidecar.exporter.over_http import HttpTransport

    return HttpTransport(backend)


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="export", daemon=True).start()


class Exporter:
    def __init__(
        self,
        journal: Journal,
        transport: Transport,
        spawn: Callable[[Callable[[], None]], None] = _in_a_thread,
    ) -> None:
        self.health = Health()
        self._database = journal.database
        self._deliveries = journal.deliveries
        self._schedule = Schedule(journal.deliveries, self.health)
        self._transport = transport
        self._spawn = spawn
        self._answers = queue.SimpleQueue[tuple[Parcel, Outcome]]()
        self._log = ThrottledLog()
        self._draining = threading.Event()
        self._thread = threading.Thread(target=self._run, name="exporter", daemon=True)

    def start(self) -> None:
        self._deliveries.retry_unjudged()
        self._thread.start()

    def drain(self, timeout: float) -> None:
        """Deliver what the backend takes within `timeout` seconds. The rest stays pending."""
        self._draining.set()
        self._deliveries.has_work.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        is_last_round = False
        while True:
            self._deliveries.has_work.clear()
            if self._draining.is_set() and not is_last_round:
                is_last_round, self.health.paused_until = True, 0
            now = time.monotonic()
            try:
                self.take_answers(now)
                is_busy = self.send_due(now)
            except Exception as error:
                self._log.warn("stuck", f"cannot send ({type(error).__name__}); will retry")
                is_busy = not self._draining.wait(_PAUSE_AFTER_A_FAULT)
                self._deliveries.has_work.set()
            if is_last_round and not is_busy:
                return self._transport.close()
            due = [at for at in (self.health.paused_until, self._schedule.aside_due()) if at > now]
            if not self._deliveries.has_work.wait(min([*due, now + _IDLE_SECONDS]) - now):
                self._database.save()

    def take_answers(self, now: float) -> None:
        while not self._answers.empty():
            self._schedule.record(*self._answers.get(), now)

    def send_due(self, now: float) -> bool:
        """Send all that may go. False if nothing is then in flight."""
        while parcel := self._schedule.next(now):
            try:
                if payloads := self._load(parcel):
                    self._spawn(partial(self._send, parcel, payloads))
                    continue
            except BaseException:
                self._schedule.release(parcel)
                raise
            self._schedule.release(parcel)
        return bool(self._schedule.in_flight)

    def _load(self, parcel: Parcel) -> list[Payload]:
        if not parcel.rows:
            return [parcels.known_good_span("runtrace probe", "runtrace-sidecar").payload]
        readable = self._deliveries.load(parcel.rows)
        parcel.rows = [each.row for each in readable]
        return [each.payload for each in readable]

    def _send(self, parcel: Parcel, payloads: list[Payload]) -> None:
        try:
            outcome = parcels.send(self._transport, parcel, payloads, self.health.request_bytes)
        except Exception as error:
            outcome = Outcome(Refusal(Cause.ERROR, type(error).__name__), parcel.sent)
        self._answers.put((parcel, outcome))
        self._deliveries.has_work.set()
