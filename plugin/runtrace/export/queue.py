"""The bounded queue between a host and its sidecar.

Invariants:
- `put` never waits for the network.
- Every run that was put is exported, failed, dropped, queued or active, and only one of these.
- A run counts against both bounds until it is settled. When either is reached, the newest run is
  dropped.
- A batch keeps its runs and its id across retries, so the sidecar counts its rejections once.
"""

import os
import random
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple, Protocol

from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS, MAX_RUN_BYTES, MIB
from runtrace.contract.logs import ThrottledLog, logger
from runtrace.contract.refusals import Refused, TooLarge
from runtrace.v1 import runtrace_pb2 as pb

LINGER_SECONDS = 0.1
HEARTBEAT_SECONDS = 9.5
_FIRST_BACKOFF, _MAX_BACKOFF = 0.05, 1.0
_GOODBYE_SECONDS = 0.5

Item = tuple[str, bytes]


class Link(Protocol):
    def export(self, request: bytes) -> pb.ExportResponse: ...
    def hang_up(self) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Limits:
    max_queued: int
    max_queued_bytes: int
    concurrency: int
    retained_failures: int


class Failure(NamedTuple):
    run_id: str
    outcome: str
    reason: str
    message: str


@dataclass(frozen=True)
class Stats:
    """Counts of runs. `exported` means that the sidecar has the run on disk."""

    exported: int
    failed: int
    dropped: int
    queued: int
    active: int
    failures: tuple[Failure, ...]
    open_runs: int
    errors: int
    """Faults of the plugin or an adapter that were kept from the host."""


class ExportQueue:
    def __init__(
        self,
        limits: Limits,
        service: str,
        connect: Callable[[], Link],
        open_runs: Callable[[], int],
    ) -> None:
        self._limits = limits
        self._service = service
        self._open_runs = open_runs
        self.links = [connect() for _ in range(limits.concurrency)]
        self._instance = os.urandom(12).hex()
        self._log = ThrottledLog()
        # Re-entrant: a finalizer or a signal handler can end a run while its thread holds this.
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)
        self._hurry = threading.Condition(self._lock)
        self._settled = threading.Condition(self._lock)
        self._workers: list[threading.Thread] = []

        self._waiting = deque[Item]()
        self._waiting_bytes = self._held = self._held_bytes = self._active = 0
        self._exported = self._errors = self._lost_at_last_flush = 0
        self._outcomes = Counter[str]()
        self._own_losses = Counter[tuple[str, str]]()
        self._failures = deque[Failure](maxlen=limits.retained_failures)

        self._born_at = monotonic()
        self._send_at = self._born_at + HEARTBEAT_SECONDS
        self._news = self._news_told = self._news_heard = 0
        self._flushing = 0
        self._in_contact = False
        self._closed = False

    def start(self) -> None:
        with self._lock:
            while len(self._workers) < len(self.links) and not self._closed:
                link = self.links[len(self._workers)]
                worker = threading.Thread(
                    target=self._run, args=[link], name="runtrace", daemon=True
                )
                worker.start()
                self._workers.append(worker)

    # The host's side

    def put(self, run_id: str, encoded: bytes) -> None:
        size, limits = len(encoded), self._limits
        with self._lock:
            if self._closed:
                loss = ("dropped", "shutdown", "it ended after shutdown")
            elif size > MAX_RUN_BYTES or size > limits.max_queued_bytes:
                loss = ("failed", "too_large", f"it takes {size / MIB:.1f} MiB")
            elif (
                self._held >= limits.max_queued or self._held_bytes + size > limits.max_queued_bytes
            ):
                loss = ("dropped", "queue_full", "the queue is full; is the sidecar keeping up?")
            else:
                self._waiting.append((run_id, encoded))
                self._waiting_bytes += size
                self._held_bytes += size
                self._held += 1
                if len(self._waiting) == 1:
                    self._send_soon()
                elif self._batch_is_ready():
                    self._work.notify()
                return
        self.lose(Failure(run_id, *loss))

    def lose(self, failure: Failure) -> None:
        """Count a run that will not be exported."""
        self._settle([], [failure], reported=True)

    def fault(self, description: str) -> None:
        with self._lock:
            self._errors += 1
            self._have_news()
        self._log.warn("fault", f"runtrace: kept an error from the host: {description}")

    def stats(self) -> Stats:
        with self._lock:
            return Stats(
                self._exported,
                self._outcomes["failed"],
                self._outcomes["dropped"],
                self._held - self._active,
                self._active,
                tuple(self._failures),
                self._open_runs(),
                self._errors,
            )

    def wait(self, timeout: float | None) -> bool:
        """Send at once, and wait until the sidecar has every run and knows of every loss."""
        with self._lock:
            self._flushing += 1
            self._work.notify_all()
            self._hurry.notify_all()
            try:
                return self._settled.wait_for(
                    lambda: self._closed or not (self._held or self._news_heard < self._news),
                    timeout and min(timeout, threading.TIMEOUT_MAX),
                )
            finally:
                self._flushing -= 1

    def flush(self, timeout: float | None) -> bool:
        self.wait(timeout)
        with self._lock:
            lost, self._lost_at_last_flush = self._lost_at_last_flush, self._outcomes.total()
            return not self._held and lost == self._lost_at_last_flush

    def close(self) -> None:
        """Give up on what is left, and tell the sidecar or, failing that, the log."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if left := self._held:
                self._outcomes["dropped"] += left
                self._own_losses["dropped", "shutdown"] += left
                self._failures.append(
                    Failure("", "dropped", "shutdown", f"{left} run(s) were left")
                )
                self._news += 1
            self._waiting.clear()
            self._waiting_bytes = self._held = self._held_bytes = self._active = 0
            for condition in (self._work, self._hurry, self._settled):
                condition.notify_all()
        for link in self.links if left else ():
            link.hang_up()
        deadline = monotonic() + _GOODBYE_SECONDS
        for worker, link in zip(self._workers, self.links, strict=False):
            if worker is not threading.current_thread():
                worker.join(max(0, deadline - monotonic()))
                link.hang_up()
        if self._news_heard < self._news and self._own_losses:
            losses = ", ".join(f"{n} {o} ({why})" for (o, why), n in self._own_losses.items())
            logger.warning("runtrace: the sidecar has not heard of all lost runs: %s", losses)

    def _have_news(self) -> None:
        self._news += 1
        self._send_soon()

    def _send_soon(self) -> None:
        if (soon := monotonic() + LINGER_SECONDS) < self._send_at:
            self._send_at = soon
            self._work.notify()

    def _batch_is_ready(self) -> bool:
        # Half of a small queue is a batch too: lingering must not be what fills the queue.
        runs = min(BATCH_RUNS, self._limits.max_queued / 2)
        size = min(BATCH_BYTES, self._limits.max_queued_bytes / 2)
        return len(self._waiting) >= runs or self._waiting_bytes >= size

    # The workers' side

    def _run(self, link: Link) -> None:
        if hasattr(signal, "pthread_sigmask"):  # A host may have SIGPIPE set to kill it.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        while (batch := self._next_batch()) is not None:
            self._deliver(link, batch)
        if link is self.links[0] and (self._in_contact or self._news_heard < self._news):
            link.close()  # The goodbye has one try, and an idle connection may have died.
            self._attempt(link, [], "")
        link.close()

    def _next_batch(self) -> list[Item] | None:
        """Wait until something should be sent. An empty batch carries only the report."""
        with self._lock:
            while not self._closed:
                pause = self._send_at - monotonic()
                hurried = self._flushing and (self._waiting or self._news_told < self._news)
                if pause <= 0 or hurried or self._batch_is_ready():
                    return self._take()
                self._work.wait(pause)
            return None

    def _take(self) -> list[Item]:
        batch: list[Item] = []
        waiting, size = self._waiting, 0
        while waiting and len(batch) < BATCH_RUNS:
            if batch and size + len(waiting[0][1]) > BATCH_BYTES:
                break
            batch.append(waiting.popleft())
            size += len(batch[-1][1])
        self._waiting_bytes -= size
        self._news_told = self._news
        if waiting:
            self._work.notify()
        else:
            self._send_at = monotonic() + HEARTBEAT_SECONDS
        return batch

    def _deliver(self, link: Link, batch: list[Item]) -> None:
        batch_id, backoff = os.urandom(12).hex(), _FIRST_BACKOFF
        while not self._closed and (refusal := self._attempt(link, batch, batch_id)):
            if isinstance(refusal, TooLarge) and len(batch) > 1:
                self._deliver(link, batch[: len(batch) // 2])
                return self._deliver(link, batch[len(batch) // 2 :])
            if isinstance(refusal, TooLarge) and batch:
                failure = Failure(batch[0][0], "failed", "too_large", str(refusal))
                self._settle(batch, [failure], reported=True)
                return None
            if not batch and self._news_heard >= self._news:
                return None  # Only a heartbeat, and the next one will do.
            if backoff >= _MAX_BACKOFF or refusal.reason == "unauthorized":
                self._log.warn(refusal.reason, f"runtrace: {refusal}. Runs wait in the queue")
            with self._lock:
                if not self._closed:
                    self._hurry.wait(backoff * random.uniform(0.5, 1))
                if not batch:
                    batch, batch_id = self._take(), os.urandom(12).hex()
            backoff = min(2 * backoff, _MAX_BACKOFF)
        return None

    def _attempt(self, link: Link, batch: list[Item], batch_id: str) -> Refused | None:
        with self._lock:
            news, report = self._news, self._report()
            self._active += 0 if self._closed else len(batch)
        runs = [encoded for _, encoded in batch]
        request = pb.ExportEnvelope(
            runs=runs, service=self._service, batch_id=batch_id, report=report
        )
        try:
            response = link.export(request.SerializeToString())
        except Refused as refusal:
            self._in_contact = False
            return refusal
        finally:
            with self._lock:
                self._active -= 0 if self._closed else len(batch)
        self._in_contact = True
        failures = [
            Failure(each.run_id, "failed", each.reason, "; ".join(map(_describe, each.issues)))
            for each in response.rejected
        ]
        self._settle(batch, failures, reported=False, heard=news)
        return None

    def _settle(
        self, batch: list[Item], failures: list[Failure], *, reported: bool, heard: int = 0
    ) -> None:
        """The sidecar counts its own rejections, so those are not `reported` to it."""
        with self._lock:
            self._news_heard = max(self._news_heard, heard)
            self._settled.notify_all()
            if batch and self._closed:
                return  # Already counted as dropped.
            if batch:
                self._held -= len(batch)
                self._held_bytes -= sum([len(encoded) for _, encoded in batch])
                self._exported += len(batch) - len(failures)
            for failure in failures:
                self._outcomes[failure.outcome] += 1
                self._failures.append(failure)
                if reported:
                    self._own_losses[failure.outcome, failure.reason] += 1
                    self._have_news()
        # Outside the lock: the host's log may be slow, and the host needs the lock.
        for _, outcome, reason, message in failures:
            self._log.warn(reason, f"runtrace: a run was {outcome}: {message}")

    def _report(self) -> pb.Report:
        return pb.Report(
            instance=self._instance,
            uptime_seconds=monotonic() - self._born_at,
            closing=self._closed,
            queued=len(self._waiting),
            open_runs=self._open_runs(),
            errors=self._errors,
            losses=[
                pb.Loss(outcome=outcome, stage="plugin", reason=reason, count=count)
                for (outcome, reason), count in list(self._own_losses.items())
            ],
        )


def _describe(issue: pb.Issue) -> str:
    return f"{issue.path}: {issue.message}" if issue.path else issue.message
