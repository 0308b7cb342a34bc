"""Joins one plugin's runs to an exporter, and keeps that plugin's counts.

In a forked child it starts afresh at its first use, with a new exporter and new run ids.
"""

import os
from itertools import count
from math import inf
from time import monotonic

from runtrace.contract.masking import Redact
from runtrace.contract.refusals import BadRecord
from runtrace.export import lifecycle
from runtrace.export.accounts import Account, Stats
from runtrace.export.exporter import SWEEP_SECONDS, Exporter, Settings
from runtrace.export.finished import encode_finished
from runtrace.export.transport import Connection
from runtrace.recorder import host_safety, parts
from runtrace.recorder.host_safety import describe, locked, reraise_if_hosts
from runtrace.recorder.known_policy import KnownPolicy
from runtrace.recorder.lineage import NO_LABELS, Labels, Place
from runtrace.recorder.parts import Encoded
from runtrace.recorder.redaction import failing_closed
from runtrace.recorder.sink import Deployment
from runtrace.recorder.spans import Run


class Hub:
    def __init__(
        self,
        settings: Settings,
        content: frozenset[str],
        retained_failures: int,
        enabled: bool,
        *,
        redact: Redact | None,
        deployment: Deployment,
    ) -> None:
        self.content = content
        self.redact: Redact | None = redact and failing_closed(redact, self.fault)
        self.deployment = deployment
        self.enabled = enabled
        self._settings = settings
        self._retained_failures = retained_failures
        self._join()
        self._start_threads()

    def _join(self) -> None:
        self._account = Account(self._retained_failures)
        # Ids that rise keep the sidecar's index cheap, and need no call for randomness each.
        self._id_prefix = os.urandom(10).hex()
        self._run_numbers = count(1)
        self._is_in_use = False
        if self.enabled:
            self._joined = lifecycle.join(self._settings, self)
        else:
            self._joined = Exporter(self._settings, lambda: Connection(self._settings.target))

    def _start_threads(self) -> None:
        try:
            if self.enabled:
                self._joined.start()
        except RuntimeError as error:
            self.fault(error)
        self._joined.log.emit()

    @property
    def _exporter(self) -> Exporter:
        if self._joined.forks != host_safety.forks:
            with locked():
                if (parents := self._joined).forks != host_safety.forks:
                    self._join()
                    self._joined.known_policy.assume(parents.known_policy.policy)
        return self._joined

    def _use(self) -> Exporter:
        exporter = self._exporter
        if not self._is_in_use and self.enabled:
            self._start_threads()
            lifecycle.watch_worker_exit()
            self._is_in_use = True
        return exporter

    # For runs

    @property
    def instance(self) -> str:
        return self._joined.ledger.instance

    @property
    def known_policy(self) -> KnownPolicy:
        return self._exporter.known_policy

    def start(
        self,
        name: str,
        kind: str,
        parent: Place | None,
        continued: str = "",
        labels: Labels | None = None,
        run_id: str = "",
    ) -> Run:
        open_runs = self._use().open_runs
        run_id = run_id or f"{self._id_prefix}-{next(self._run_numbers):08x}"
        labels = labels or (parent.labels if parent else NO_LABELS)
        run = Run(self, run_id, name, kind, parent, continued, labels)
        if self.enabled:
            open_runs.add(run, self)
        return run

    def send(self, run: Run, *, shows_progress: bool = False) -> None:
        if not self.enabled:
            return parts.discard(run)
        exporter = self._use()
        try:
            with locked():
                parts.send(run, self, shows_progress=shows_progress)
                exporter.open_runs.after_sending(run, self)
        except Exception as error:
            self.fault(error)
        return exporter.log.emit()

    def discard(self, run: Run) -> None:
        """Forget a run that has only just started, as if it never had."""
        self._exporter.open_runs.forget(run)

    def follow(self, run: Run) -> None:
        if self.enabled:
            self._use().open_runs.follow(run, self)

    def put(self, encoded: Encoded) -> None:
        self._joined.put(encoded, self._account)

    def fault(self, error: Exception) -> None:
        reraise_if_hosts(error)
        self._exporter.fault(self._account, error)

    # For the plugin

    def export(self, trace: object) -> None:
        if not self.enabled:
            return
        exporter = self._use()
        try:
            encoded = encode_finished(
                trace, self.content, exporter.known_policy, self.redact, self.deployment
            )
        except BadRecord as bad:
            encoded = Encoded(bad.run_id, b"", b"", 1, problem=str(bad), problem_reason=bad.reason)
        except Exception as error:
            reraise_if_hosts(error)
            encoded = Encoded("", b"", b"", 1, problem=describe(error))
        with locked():
            self.put(encoded)
        exporter.log.emit()

    def wait(self, timeout: float | None) -> bool:
        """Send at once, and wait until the sidecar has all that has ended until now."""
        if not self.enabled:
            return True
        deadline, exporter = _deadline(timeout), self._use()
        exporter.open_runs.send_ended_spans(self)
        last_number, is_delivered = exporter.queue.last_number, exporter.delivered(self._account)
        exporter.hurry()
        exporter.wait_until(is_delivered, deadline)
        with locked():
            return not exporter.queue.holds(self._account, last_number)

    def flush(self, timeout: float | None) -> bool:
        deadline = _deadline(timeout)
        is_delivered = self.wait(timeout)
        if is_delivered and self.enabled:
            self._joined.sweep(min(deadline, monotonic() + SWEEP_SECONDS))
        account = self._account
        lost_before, account.lost_at_last_flush = account.lost_at_last_flush, account.lost_records
        return is_delivered and account.lost_at_last_flush == lost_before

    def shutdown(self, timeout: float | None) -> bool:
        exporter = self._exporter
        exporter.open_runs.abandon(self)
        try:
            return self.flush(timeout)
        finally:
            if self.enabled:
                exporter.remove_user(self, self._account)

    def stats(self) -> Stats:
        exporter, account = self._exporter, self._account
        with locked():
            active = exporter.queue.active_runs(account)
            return Stats(
                exported=account.exported,
                failed=account.lost_runs["failed"],
                dropped=account.lost_runs["dropped"],
                queued=account.held_runs - active,
                active=active,
                failures=tuple(account.failures),
                open_runs=exporter.open_runs.count(self),
                errors=account.errors,
            )


def _deadline(timeout: float | None) -> float:
    return inf if timeout is None else monotonic() + timeout
