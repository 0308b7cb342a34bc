"""Takes in the plugins' reports: their losses for the ledger, and who was heard from when."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from runtrace.contract.labels import label
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.model import Report
from runtrace.contract.refusals import REPORTED_LOSSES, LossKind
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.ledger import Ledger

LIVE_SECONDS = 30
"""Three missed heartbeats: after this an instance's gauges no longer count."""
_REMEMBERED_SECONDS = 3600
_MAX_INSTANCES = 10_000


class Instance(NamedTuple):
    service: str
    heard_at: float
    report: Report

    @property
    def is_live(self) -> bool:
        return time.time() - self.heard_at < LIVE_SECONDS


class Plugins:
    def __init__(self) -> None:
        self.last_heard: dict[str, float] = {}
        self._instances: dict[str, Instance] = {}  # The one heard of longest ago comes first.
        self._log = ThrottledLog()

    def instances(self) -> list[Instance]:
        """Those that have not said goodbye, and have not been silent for an hour."""
        horizon = time.time() - _REMEMBERED_SECONDS
        return [each for each in list(self._instances.values()) if each.heard_at > horizon]

    def count(self, service: str, report: Report, ledger: Ledger) -> None:
        """Add what is new in its cumulative counts to the ledger."""
        instance = label(report.instance)
        for loss in report.losses:
            kind = LossKind(loss.outcome, loss.stage, loss.reason)
            if kind not in REPORTED_LOSSES:
                self._log.warn(
                    "reason",
                    "a plugin reports a kind of loss that this release "
                    "does not know; upgrade the sidecar",
                )
                continue
            runs = ledger.advance(loss.count, instance, *kind)
            spans = ledger.advance(loss.spans, instance, *kind, "spans")
            ledger.lose(kind, service, Amount(runs, spans if loss.spans >= loss.count else runs))
        counts = {"plugin_errors": report.errors}
        if stats := report.compactions:
            counts["compactions"] = stats.count
            counts["saved_tokens"] = stats.saved_tokens
            counts["removed_messages"] = stats.removed_messages
        for name, count in counts.items():
            ledger.count_reported(name, service, ledger.advance(count, instance, name))

    def hear(self, service: str, report: Report) -> None:
        state = replace(report, instance=label(report.instance), losses=[])
        heard = Instance(service, time.time(), state)
        self.last_heard[heard.service] = heard.heard_at
        self._instances.pop(heard.report.instance, None)
        if not heard.report.closing:
            self._instances[heard.report.instance] = heard
            if len(self._instances) > _MAX_INSTANCES:
                del self._instances[next(iter(self._instances))]
        elif not heard.report.ephemeral:
            # Instances that were killed earlier must not make a planned stop look like silence.
            self._instances = {
                key: each
                for key, each in self._instances.items()
                if each.service != heard.service or each.is_live
            }
