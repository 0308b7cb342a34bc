"""The health of delivery, and of each agent."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from runtrace import __version__
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.exporter import Sender
from runtrace_sidecar.ingest import Ingest
from runtrace_sidecar.journal.reader import Reader
from runtrace_sidecar.journal.store import Journal
from runtrace_sidecar.metrics.series import BUCKETS, Timings

_MAX_PLUGINS = 50


@dataclass
class Overview:
    journal: Journal
    ingest: Ingest
    backend: Backend | None
    sender: Sender | None
    grpc: str

    def status(self) -> dict[str, Any]:
        ledger = self.journal.ledger.snapshot()
        losses: list[dict[str, Any]] = [
            dict(zip(("outcome", "service", "stage", "reason"), key[1:], strict=True))
            | {"count": int(count), "lastAt": ledger["last_loss", *key[1:]] * 1000}
            for key, count in ledger.items()
            if key[0] == "loss"
        ]
        stored = ledger.get(("runs", "failed"), 0)
        partial = Reader(self.journal.path).taken_in_part() if stored else 0
        counters = {
            **{name: ledger.get((name,), 0) for name in ("received", "exported", "retried")},
            "pending": ledger.get(("runs", "pending"), 0),
            **{
                outcome: sum(loss["count"] for loss in losses if loss["outcome"] == outcome)
                for outcome in ("failed", "dropped", "evicted")
            },
            "retryable": stored - partial,
            "partial": partial,
        }
        return {
            "version": __version__,
            "counters": {name: int(count) for name, count in counters.items()},
            "totals": self._totals(),
            "grpc": self.grpc,
            "losses": losses,
            "backend": self._backend(),
            "journalProblem": self.journal.problem,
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
        tally = self.ingest.tally
        tokens = tally.tokens.cells.copy().values()
        return {
            "inputTokens": sum(cell.input for cell in tokens),
            "outputTokens": sum(cell.output for cell in tokens),
            "compactions": sum(cell[0] for cell in tally.compactions.cells.copy().values()),
        }

    def _backend(self) -> dict[str, Any] | None:
        if not self.sender:
            return None
        error_at, error = self.sender.last_error or (0, None)
        return {
            "endpoint": str(self.backend),
            "lastError": error and str(error),
            "lastErrorAt": error_at * 1000 or None,
            "failing": error_at > (self.sender.last_success or 0),
        }

    def agents(self) -> dict[str, Any]:
        """Since the sidecar started, from the same tallies as /metrics."""
        codes: dict[tuple[str, ...], dict[str, int]] = {}
        for (service, _, kind, name, code), [
            count,
            _,
        ] in self.ingest.tally.codes.cells.copy().items():
            by_code = codes.setdefault((service, kind, name), {})
            by_code[code] = by_code.get(code, 0) + count
        agents = [
            dict(zip(("service", "kind", "name"), labels, strict=True))
            | {"statuses": cell.statuses.copy(), "codes": codes.get(labels, {})}
            | _latency(cell)
            for labels, cell in sorted(self.ingest.tally.runs.cells.copy().items())
        ]
        return {"agents": agents}


def _latency(cell: Timings) -> dict[str, Any]:
    counts = list(accumulate(cell.buckets))

    def under(share: float) -> float | None:
        bounds = zip(BUCKETS, counts, strict=False)
        return next((bound * 1000 for bound, count in bounds if count >= share * counts[-1]), None)

    mean = cell.total_ns / max(counts[-1], 1) / 1e6
    return {"meanMs": mean, "p50UnderMs": under(0.5), "p95UnderMs": under(0.95)}
