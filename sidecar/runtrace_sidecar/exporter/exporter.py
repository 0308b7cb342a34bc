"""Sends pending runs, oldest first, until each is confirmed or finally refused."""

import random
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Protocol

from runtrace.contract.framing import cut_within
from runtrace.contract.limits import MIB
from runtrace.contract.logs import ThrottledLog, logger
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.outcomes import Cause, Failure
from runtrace_sidecar.journal.deliveries import Delivery
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.otlp import fragments

MAX_REQUEST_BYTES = 5 * MIB // 4  # Far under the usual limit of 4 MiB; more only costs memory.
_MIN_REQUEST_BYTES = MIB // 8
_FIRST_BACKOFF, _STUCK_BACKOFF, _MAX_BACKOFF, _MAX_ASKED_DELAY = 0.1, 1.5, 5.0, 300.0


class Transport(Protocol):
    def send(self, request: bytes) -> Failure | None: ...
    def close(self) -> None: ...


def connect(backend: Backend) -> Transport:
    # Imported here so that only one of the two clients takes up memory.
    if backend.protocol == "grpc":
        from runtrace_sidecar.exporter.over_grpc import GrpcTransport

        return GrpcTransport(backend)
    from runtrace_sidecar.exporter.over_http import HttpTransport

    return HttpTransport(backend)


class TryLater(Exception):
    def __init__(self, delay: float) -> None:
        self.delay = delay


class Exporter:
    def __init__(self, journal: Journal, transport: Transport) -> None:
        self.errors = Counter({cause.name.lower(): 0 for cause in Cause})
        self.last_error: tuple[float, Failure] | None = None
        self.last_success: float | None = None
        self._database = journal.database
        self._deliveries = journal.deliveries
        self._transport = transport
        self._request_bytes = MAX_REQUEST_BYTES
        self._sent_of_large_run: dict[int, int] = {}
        self._log = ThrottledLog()
        self._draining = threading.Event()
        self._thread = threading.Thread(target=self._run, name="exporter", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def drain(self, timeout: float) -> None:
        """Deliver what the backend takes within `timeout` seconds. The rest stays pending."""
        self._draining.set()
        self._deliveries.has_work.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        backoff, delay = 0.0, 0.0
        while True:
            self._deliveries.has_work.clear()
            last_chance = self._draining.is_set()
            try:
                while self.step():
                    if backoff:
                        logger.info("the backend answers again")
                    backoff = 0
            except Exception as error:
                delay = error.delay if isinstance(error, TryLater) else 0
                backoff = min(2 * backoff or _FIRST_BACKOFF, _MAX_BACKOFF)
                if not (isinstance(error, TryLater) or last_chance):
                    self._log.warn("stuck", f"cannot send ({type(error).__name__}); will retry")
                if backoff >= _STUCK_BACKOFF and not (delay or last_chance):
                    self._go_around()
            if last_chance:
                return self._transport.close()
            if backoff:
                pause = backoff * random.uniform(0.5, 1)
                self._draining.wait(max(pause, min(delay, _MAX_ASKED_DELAY)))
            elif not self._deliveries.has_work.wait(5):
                self._database.save()

    def _go_around(self) -> None:
        """Try the newest runs for a moment, in case it is the oldest that the backend chokes on."""
        deadline = time.monotonic() + 1
        with suppress(Exception):
            while time.monotonic() < deadline and (
                newest := self._deliveries.pending(0, newest=True)
            ):
                self._deliver(newest)

    def step(self) -> bool:
        """Settle one request's worth of runs, if any are pending. Raises TryLater."""
        batches = self._deliveries.pending(self._request_bytes)
        if batches:
            self._deliver(batches)
        return bool(batches)

    def _deliver(self, batches: list[Delivery]) -> None:
        first = batches[0]
        if len(batches) == 1 and first.row.entries == 1:
            return self._settle(batches, self._send_run(first))
        if len(batches) > 1 or len(first.payload.spans) <= self._request_bytes:
            failure = self._send(fragments.request(batch.payload for batch in batches))
            if not failure or failure.cause.action == "fail":
                return self._settle(batches, failure)
        # Halve until the culprit stands alone.
        if len(batches) == 1:
            batches = list(self._deliveries.split(first))
        self._deliver(batches[: len(batches) // 2])
        return self._deliver(batches[len(batches) // 2 :])

    def _send_run(self, batch: Delivery) -> Failure | None:
        """Send one run, in as many requests as its spans need. A retry resumes where it was."""
        resource, scope, spans = batch.payload
        start, limit = self._sent_of_large_run.get(batch.row.id, 0), self._request_bytes
        failure = None
        while start < len(spans) and not failure:
            end = cut_within(spans, start, limit)
            failure = self._send(fragments.request([(resource, scope, spans[start:end])]))
            if not failure:
                start = self._sent_of_large_run[batch.row.id] = end
            elif failure.cause is Cause.TOO_LARGE and cut_within(spans, start, 0) < end:
                failure, limit = None, (end - start) // 2
        self._sent_of_large_run.pop(batch.row.id, None)
        return failure._replace(cause=Cause.PARTIAL) if failure and start else failure

    def _send(self, request: bytes) -> Failure | None:
        failure = self._transport.send(request)
        if not failure:
            self.last_success = time.time()
            self._request_bytes = min(self._request_bytes * 17 // 16, MAX_REQUEST_BYTES)
            return None
        self.errors[failure.cause.name.lower()] += 1
        self.last_error = (time.time(), failure)
        # Size may be the trouble whatever is said: links are slow, and proxies reset or give 502.
        if failure.cause is Cause.TOO_LARGE or (
            failure.cause.action == "retry" and not failure.delay
        ):
            self._request_bytes = max(
                min(len(request), self._request_bytes) // 2, _MIN_REQUEST_BYTES
            )
        if failure.cause.action == "retry":
            self._log.warn(failure.cause.name, f"{failure}. Runs wait in the journal")
            raise TryLater(failure.delay)
        return failure

    def _settle(self, batches: list[Delivery], failure: Failure | None) -> None:
        self._deliveries.settle(
            [batch.row for batch in batches], failure.cause.reason if failure else None
        )
        if failure:
            cure = "runtrace retry" + (" --all" if failure.cause is Cause.PARTIAL else "")
            runs = sum(batch.row.runs for batch in batches)
            self._log.warn(
                failure.cause.name, f"{runs} run(s) failed: {failure}. Then run `{cure}`"
            )
