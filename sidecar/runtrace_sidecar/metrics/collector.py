"""Declares every series once. docs/metrics.md is kept equal to this by a test."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    Exemplar,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from runtrace import __version__
from runtrace.contract.refusals import LOSSES
from runtrace_sidecar.journal.ledger import Key
from runtrace_sidecar.journal.reader import Reader
from runtrace_sidecar.journal.store import Journal
from runtrace_sidecar.metrics.plugins import Plugins
from runtrace_sidecar.metrics.series import BUCKETS, Family, Timings
from runtrace_sidecar.metrics.tally import Tally

Samples = Mapping[tuple[str, ...], float] | float
_BOUNDS = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]


def _counter(name: str, labels: str, samples: Samples, meaning: str) -> Metric:
    return _fill(CounterMetricFamily(f"runtrace_{name}", meaning, labels=labels.split()), samples)


def _gauge(name: str, labels: str, samples: Samples, meaning: str) -> Metric:
    return _fill(GaugeMetricFamily(f"runtrace_{name}", meaning, labels=labels.split()), samples)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples.items() if isinstance(samples, Mapping) else [((), samples)]:
        family.add_metric(labels, value)
    return family


def _histogram(name: str, labels: str, timings: Family[Timings], meaning: str) -> Metric:
    family = HistogramMetricFamily(f"runtrace_{name}", meaning, labels=labels.split())
    for values, cell in timings.cells.copy().items():
        exemplars = [
            found and Exemplar({"trace_id": found[0]}, found[1] / 1e9, found[2] / 1e9)
            for found in cell.exemplars
        ]
        buckets = zip(_BOUNDS, accumulate(cell.buckets.copy()), exemplars, strict=True)
        family.add_metric(values, list(buckets), cell.total_ns / 1e9)  # type: ignore[arg-type]
    return family


def _by_status(timings: Family[Timings]) -> Samples:
    return {
        (*labels, status): count
        for labels, cell in timings.cells.copy().items()
        for status, count in cell.statuses.items()
        if count or status in ("completed", "failed")
    }


def _column(family: Family[list[int]] | Family[list[float]], index: int = 0) -> Samples:
    return {labels: cell[index] for labels, cell in family.cells.copy().items()}


class SidecarCollector(Collector):
    def __init__(
        self,
        journal: Journal,
        tally: Tally,
        plugins: Plugins,
        refused_requests: Counter[str],
        backend_errors: Counter[str] | None,
    ) -> None:
        self._journal = journal
        self._tally = tally
        self._plugins = plugins
        self._refused_requests = refused_requests
        self._backend_errors = backend_errors

    def collect(self) -> Iterable[Metric]:
        ledger = defaultdict[Key, float](float, self._journal.ledger.snapshot())
        services = [key[1] for key in ledger if key[0] == "service"]
        yield from self._delivery(ledger, services)
        yield from self._sidecar(ledger)
        yield from self._runs()
        yield from self._usage()
        yield from self._hosts(ledger, services)

    # fmt: off
    def _delivery(self, ledger: Mapping[Key, float], services: list[str]) -> Iterator[Metric]:
        losses = [(o, service, stage, why) for service in services for o, stage, why in LOSSES]

        def lost(outcome: str) -> dict[Key, float]:
            return {key[1:]: ledger["loss", *key] for key in losses if key[0] == outcome}

        oldest = Reader(self._journal.path).oldest_pending() if ledger["runs", "pending"] else None
        yield _counter("traces_received", "", ledger["received",],
            "Runs that the sidecar accepted or rejected.")
        yield _counter("traces_duplicate", "", ledger["duplicates",],
            "Runs that were already in the journal, and were acknowledged again.")
        yield _counter("traces_deferred", "", ledger["deferred",],
            "Runs refused for now, since the journal was full or unwritable. Clients resend them.")
        yield _counter("traces_exported", "", ledger["exported",],
            "Runs that the destination confirmed.")
        yield _counter("traces_failed", "service stage reason", lost("failed"),
            "Runs refused for what they are.")
        yield _counter("traces_dropped", "service stage reason", lost("dropped"),
            "Runs given up for lack of room or time.")
        yield _gauge("traces_pending", "", ledger["runs", "pending"],
            "Runs in the journal that the destination has not confirmed yet.")
        yield _counter("traces_retried", "", ledger["retried",],
            "Runs queued again by runtrace retry.")
        yield _counter("traces_evicted", "", sum(lost("evicted").values()),
            "Failed runs that were deleted for room.")
        yield _gauge("last_loss_timestamp_seconds", "outcome service stage reason",
            {key: ledger["last_loss", *key] for key in losses},
            "When the latest loss was counted, or 0. Alert on this: a loss may precede a scrape.")
        yield _gauge("oldest_pending_age_seconds", "", time.time() - oldest if oldest else 0,
            "How long ago the oldest pending run arrived, or 0.")

    def _sidecar(self, ledger: Mapping[Key, float]) -> Iterator[Metric]:
        journal = self._journal
        yield _gauge("build_info", "version", {(__version__,): 1},
            "The sidecar's version.")
        yield _gauge("embedded_mode", "", self._backend_errors is None,
            "1 if no backend is set, so that the journal is the destination.")
        yield _counter("backend_errors", "cause",
            {(cause,): n for cause, n in dict(self._backend_errors or {}).items()},
            "Requests to the backend that failed, retried ones included.")
        yield _counter("requests_refused", "reason",
            {(reason,): n for reason, n in dict(self._refused_requests).items()},
            "Whole requests that a door refused. The client was told.")
        yield _gauge("journal_bytes", "", journal.file_bytes(),
            "The size of the journal's files, which stays under --max-disk.")
        yield _gauge("journal_undelivered_bytes", "",
            ledger["bytes", "pending"] + ledger["bytes", "failed"],
            "The room that pending and failed runs take.")
        yield _gauge("journal_capacity_bytes", "", journal.budget.capacity,
            "The room for runs: --max-disk less what the write-ahead log may need.")
        yield _gauge("journal_writable", "", journal.problem is None,
            "0 from a failed write to the journal until one succeeds.")

    def _runs(self) -> Iterator[Metric]:
        tally = self._tally
        yield _counter("runs", "service kind name status", _by_status(tally.runs),
            "Runs by outcome.")
        yield _counter("run_codes", "service status kind name code", _column(tally.codes),
            "Runs that ended with a code, such as an exception class, empty or superseded.")
        yield _gauge("last_run_code_timestamp_seconds", "service status kind name code",
            _column(tally.codes, 1),
            "When the latest such run arrived. Alert on this: the counter is born at 1.")
        yield _histogram("run_duration_seconds", "service kind name", tally.runs,
            "How long runs took, pauses included.")
        yield _counter("model_calls", "service model status", _by_status(tally.models),
            "Model calls by outcome.")
        yield _histogram("model_duration_seconds", "service model", tally.models,
            "How long model calls took.")
        yield _counter("tool_calls", "service tool status", _by_status(tally.tools),
            "Tool attempts by outcome.")
        yield _histogram("tool_duration_seconds", "service tool", tally.tools,
            "How long tool attempts took.")
        yield _counter("skill_loads", "service name", _column(tally.skill_loads),
            "Calls of Fevex's skill loader, by agent.")

    def _usage(self) -> Iterator[Metric]:
        tally = self._tally

        def tokens(field: str, *kind: str) -> dict[Key, float]:
            cells = tally.tokens.cells.copy().items()
            return {(*key, *kind): n for key, cell in cells if (n := getattr(cell, field))}

        yield _counter("tokens", "service name model type",
            tokens("input", "input") | tokens("output", "output"),
            "Tokens of model calls, each counted once. type is input or output.")
        yield _counter("cached_tokens", "service name model type",
            tokens("cache_read", "read") | tokens("cache_write", "write"),
            "The part of the input tokens that went through a cache. type is read or write.")
        yield _counter("reasoning_tokens", "service name model", tokens("reasoning"),
            "The part of the output tokens spent on reasoning.")
        yield _counter("model_calls_without_usage", "service name model", tokens("unreported"),
            "Completed model calls that reported no usage, so that token totals fall short.")
        yield _counter("cost", "service name currency", _column(tally.costs),
            "The cost that runtimes reported, each amount counted once.")
        yield _counter("compactions", "service name", _column(tally.compactions),
            "Context compactions, from traces.")
        yield _counter("compaction_saved_tokens", "service name", _column(tally.compactions, 1),
            "Tokens before less tokens after, where a compaction gave both.")
        yield _counter("compaction_removed_messages", "service name", _column(tally.compactions, 2),
            "Messages that compactions removed.")

    def _hosts(self, ledger: Mapping[Key, float], services: list[str]) -> Iterator[Metric]:
        heard: dict[Key, float] = {(s,): at for s, at in self._plugins.last_heard.copy().items()}
        instances = self._plugins.instances()
        live = [each for each in instances if each.is_live]
        uptimes = dict.fromkeys(heard, 0.0)
        for service, _, report in instances:
            if not report.ephemeral:
                uptimes[service,] = max(uptimes.get((service,), 0), report.uptime_seconds)

        def reported(name: str) -> dict[Key, float]:
            return {(service,): ledger[name, service] for service in services}

        def summed(field: str | None) -> dict[Key, float]:
            sums = defaultdict[Key, float](float, dict.fromkeys(heard, 0))
            for each in live:
                sums[each.service,] += getattr(each.report, field) if field else 1
            return sums

        yield _counter("runtime_compactions", "service", reported("compactions"),
            "Compactions by the runtime's own count. Never add it to runtrace_compactions_total.")
        yield _counter("runtime_compaction_saved_tokens", "service", reported("saved_tokens"),
            "Tokens saved, by the runtime's own count.")
        yield _counter("runtime_compaction_removed_messages", "service",
            reported("removed_messages"),
            "Messages removed, by the runtime's own count.")
        yield _counter("plugin_errors", "service", reported("plugin_errors"),
            "Faults of a plugin or an adapter that were kept from the host.")
        yield _gauge("plugin_instances", "service", summed(None),
            "Plugins heard from in the last 30 seconds.")
        yield _gauge("plugin_queued_runs", "service", summed("queued"),
            "Finished runs that wait in those plugins.")
        yield _gauge("plugin_open_runs", "service", summed("open_runs"),
            "Runs that have started in those hosts and not ended.")
        yield _gauge("plugin_paused_runs", "service", summed("paused_runs"),
            "The open runs that are paused, where the runtime shows it.")
        yield _gauge("plugin_last_heartbeat_timestamp_seconds", "service", heard,
            "When a plugin of the service last reported.")
        yield _gauge("plugin_uptime_seconds", "service", uptimes,
            "The longest uptime of a plugin, outside browsers, that has not said goodbye.")
    # fmt: on
