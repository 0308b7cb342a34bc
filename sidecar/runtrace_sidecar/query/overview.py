"""The health of delivery, and of each agent."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from runtrace import __version__
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.exporter import Exporter
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.journal.counters import Losses
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import Reader
from runtrace_sidecar.processors.accounting import BUCKETS, Timings

_MAX_PLUGINS = 50
_NO_RUNS = dict.fromkeys(("completed", "failed", "cancelled", "paused"), 0)


@dataclass
class Overview:
    journal: Journal
    ingest: Ingest
    backend: Backend | None
    exporter: Exporter | None
    grpc: str

    def status(self) -> dict[str, Any]:
        ledger = self.journal.counters
        losses = list(ledger.losses())
        stored = ledger.held("failed").runs
        partial = Reader(self.journal.path).taken_in_part() if stored else 0
        counters = {
            "received": ledger.flow("received").runs,
            "exported": ledger.flow("exported").runs,
            "retried": ledger.flow("retried").runs,
            "pending": ledger.held("pending").runs,
            **{
                outcome: sum(each.amount.runs for each in losses if each.kind.outcome == outcome)
                for outcome in ("failed", "dropped", "evicted")
            },
            "retryable": stored - partial,
            "partial": partial,
            "pendingSpans": ledger.held("pending").spans,
        }
        return {
            "version": __version__,
            "counters": counters,
            "totals": self._totals(),
            "grpc": self.grpc,
            "losses": [_describe_losses(each) for each in losses],
            "backend": self._backend(),
            "journalProblem": self.journal.database.problem,
            "plugins": [
                {
                    "service": each.service,
                    "instance": each.report.instance,
                    "heardAt": each.heard_at * 1000,
                    "live": each.is_live,
                    "queued": each.report.queued,
                    "openRuns": each.report.open_runs,
                    "pausedRuns": each.report.paused_runs,
                }
                for each in self.ingest.plugins.instances()[: -_MAX_PLUGINS - 1 : -1]
            ],
        }

    def _totals(self) -> dict[str, int]:
        totals = self.ingest.writer.totals
        tokens = totals.tokens.cells().values()
        return {
            "inputTokens": sum(cell.input for cell in tokens),
            "outputTokens": sum(cell.output for cell in tokens),
            "compactions": sum(cell.count for cell in totals.compactions.cells().values()),
        }

    def _backend(self) -> dict[str, Any] | None:
        if not self.exporter:
            return None
        health = self.exporter.health
        return {
            "endpoint": str(self.backend),
            "lastError": health.last_error and str(health.last_error),
            "lastErrorAt": health.last_error_at * 1000 or None,
            "failing": health.outage is not None,
        }

    def agents(self) -> dict[str, Any]:
        """From the same totals as /metrics."""
        totals = self.ingest.writer.totals
        codes = defaultdict[tuple[str, ...], Counter[str]](Counter)
        for (service, _, kind, name, code), cell in totals.codes.cells().items():
            codes[service, kind, name][code] += int(cell.value)
        agents = [
            {"service": service, "kind": kind, "name": name}
            | {"statuses": _NO_RUNS | cell.statuses, "codes": dict(codes[service, kind, name])}
            | _latency(cell)
            for (service, kind, name), cell in sorted(totals.runs.cells().items())
        ]
        return {"agents": agents}


def _describe_losses(losses: Losses) -> dict[str, Any]:
    return losses.kind._asdict() | {
        "service": losses.service,
        "count": losses.amount.runs,
        "spans": losses.amount.spans,
        "lastAt": losses.last_at * 1000,
    }


def _latency(cell: Timings) -> dict[str, Any]:
    counts = cell.cumulative_counts()

    def under(share: float) -> float | None:
        bounds = zip(BUCKETS, counts, strict=False)
        return next((bound * 1000 for bound, count in bounds if count >= share * counts[-1]), None)

    mean = cell.total_ns / max(counts[-1], 1) / 1e6
    return {"meanMs": mean, "p50UnderMs": under(0.5), "p95UnderMs": under(0.95)}
