"""Counts what became of each run: for its plugin's `stats()`, and for the sidecar.

Invariants:
- A loss is counted once, in the account of its plugin and in the report.
- The report is cumulative. `version` rises with each change, and `acknowledged_version` follows.
"""

import os
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import REPORTED_LOSSES
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.parts import Encoded
from runtrace.v1 import runtrace_pb2 as pb

_KINDS = {
    reason: pb.Loss(outcome=outcome, stage=stage, reason=reason)
    for outcome, stage, reason in REPORTED_LOSSES
    if stage != "runtime"
}


class LostRun(NamedTuple):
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
    failures: tuple[LostRun, ...]
    open_runs: int
    errors: int
    """Faults of the plugin or an adapter that were kept from the host."""


class Account:
    """One plugin's share of an exporter. A record is a run, or a part of one."""

    def __init__(self, retained_failures: int) -> None:
        self.exported = self.errors = 0
        self.held_runs = self.held_records = 0
        self.lost_runs = {"failed": 0, "dropped": 0}
        self.lost_records = self.lost_at_last_flush = 0
        self.failures = deque[LostRun](maxlen=retained_failures)

    def lose(self, loss: LostRun, is_run: bool) -> None:
        self.lost_records += 1
        if is_run:
            self.lost_runs[loss.outcome] += 1
            self.failures.append(loss)


class DeferredLog:
    """The host's log may block, so a thread notes warnings under the lock, and emits them after."""

    def __init__(self) -> None:
        self._log = ThrottledLog()
        self._by_thread: dict[int, dict[str, list[str]]] = {}

    def warn(self, topic: str, message: str) -> None:
        topics = self._by_thread.setdefault(threading.get_ident(), {})
        topics.setdefault(topic, []).append(f"runtrace: {message}")

    def emit(self) -> None:
        if self._by_thread:
            for topic, messages in self._by_thread.pop(threading.get_ident(), {}).items():
                try:
                    for message in messages:
                        self._log.warn(topic, message)
                except Exception as error:  # A broken log filter must not stop a run or a thread.
                    reraise_if_hosts(error)


class Ledger:
    """What the sidecar is told of this instance. Change it only with the lock."""

    def __init__(self, log: DeferredLog) -> None:
        self.instance = os.urandom(12).hex()
        self.version = self.acknowledged_version = 0
        self._loss_version = self._errors = 0
        self._log = log
        self._born_at = monotonic()
        self._runs = defaultdict[str, int](int)
        self._spans = defaultdict[str, int](int)

    @property
    def has_news(self) -> bool:
        return self.acknowledged_version < self.version

    @property
    def has_unreported_losses(self) -> bool:
        return self.acknowledged_version < self._loss_version

    def lose(self, encoded: Encoded, account: Account, reason: str, message: str) -> None:
        loss = LostRun(encoded.run_id, _KINDS[reason].outcome, reason, message)
        # Not by `count` and `Account.lose`: a signal handler could come between those calls.
        encoded.is_taken = True
        if not (encoded.is_run or encoded.spans):
            return  # It only showed progress.
        self._runs[reason] += encoded.is_run
        self._spans[reason] += encoded.spans
        self.version = self._loss_version = self.version + 1
        account.lost_records += 1
        if encoded.is_run:
            account.lost_runs[loss.outcome] += 1
            account.failures.append(loss)
        self.warn_of(loss, encoded.is_run)

    def warn_of(self, loss: LostRun, is_run: bool) -> None:
        what = "a run was" if is_run else "some spans of a run were"
        self._log.warn(loss.reason, f"{what} {loss.outcome}: {loss.message}")

    def count(self, reason: str, runs: int, spans: int) -> None:
        """A loss from a file that another process left."""
        self._runs[reason] += runs
        self._spans[reason] += spans
        self.version = self._loss_version = self.version + 1

    def fault(self, account: Account, description: str) -> None:
        account.errors += 1
        self._errors += 1
        self.version += 1
        self._log.warn("fault", f"kept an error from the host: {description}")

    def report(self) -> pb.Report:
        uptime = monotonic() - self._born_at
        report = pb.Report(instance=self.instance, uptime_seconds=uptime, errors=self._errors)
        for reason, runs in list(self._runs.items()):
            loss = report.losses.add(count=runs, spans=self._spans[reason])
            loss.MergeFrom(_KINDS[reason])
        return report

    def describe_losses(self) -> str:
        return ", ".join(
            f"{loss.count or f'{loss.spans} span(s)'} {loss.outcome} ({loss.reason})"
            for loss in self.report().losses
        )
