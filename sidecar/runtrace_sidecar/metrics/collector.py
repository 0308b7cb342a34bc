"""Declares every series once. docs/metrics.md is kept equal to this by a test."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from runtrace import __version__
from runtrace.contract.labels import OVERFLOW, label
from runtrace.contract.model import Report
from runtrace.contract.refusals import LOSSES
from runtrace_sidecar.exporter.health import Health
from runtrace_sidecar.exporter.outcomes import Cause
from runtrace_sidecar.journal.counters import Amount, Counters
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import Reader
from runtrace_sidecar.metrics.families import Samples, counter, gauge, histogram
from runtrace_sidecar.metrics.plugins import Plugins
from runtrace_sidecar.metrics.series import Cell, Family, Values
from runtrace_sidecar.metrics.totals import Totals
from runtrace_sidecar.processors.accounting import Timings

_MAX_OPEN_NAMES = 1000


def _by_status(timings: Family[Timings]) -> Samples:
    return {
        (*labels, status): count
        for labels, cell in timings.cells().items()
        for status, count in ({"completed": 0, "failed": 0} | cell.statuses).items()
    }


def _field(family: Family[Cell], name: str = "value") -> Samples:
    return {labels: getattr(cell, name) for labels, cell in family.cells().items()}


class SidecarCollector(Collector):
    def __init__(
        self,
        journal: Journal,
        totals: Totals,
        plugins: Plugins,
        refused_requests: Counter[str],
        backend: Health | None,
    ) -> None:
        self._journal = journal
        self._reader = Reader(journal.path)
        self._totals = totals
        self._plugins = plugins
        self._refused_requests = refused_requests
        self._backend = backend

    def collect(self) -> Iterable[Metric]:
        ledger = self._journal.counters
        yield from self._delivery(ledger)
        yield from self._sidecar(ledger)
        yield from self._runs()
        yield from self._open_runs(ledger)
        yield from self._usage()
        yield from self._hosts(ledger)

    # fmt: off
    def _delivery(self, ledger: Counters) -> Iterator[Metric]:
        losses = [ledger.lost(kind, service) for service in ledger.services() for kind in LOSSES]
        losses += [each for each in ledger.losses() if each.kind not in LOSSES]  # Of old releases.
        set_aside = self._reader.set_aside() if ledger.held("pending").spans else Amount()

        def lost(outcome: str, unit: str) -> dict[Values, float]:
            return {
                (each.service, each.kind.stage, each.kind.reason): getattr(each.amount, unit)
                for each in losses if each.kind.outcome == outcome
            }

        for name, unit, noun in (("traces", "runs", "Runs"), ("spans", "spans", "Spans")):
            count = attrgetter(unit)
            yield counter(f"{name}_received", "", count(ledger.flow("received")),
                f"{noun} that the sidecar accepted or rejected.")
            yield counter(f"{name}_duplicate", "", count(ledger.flow("duplicates")),
                f"{noun} that were already in the journal, and were acknowledged again.")
            yield counter(f"{name}_deferred", "", count(ledger.flow("deferred")),
                f"{noun} refused for now, since the journal was full or unwritable. "
                "Clients resend them.")
            yield counter(f"{name}_exported", "", count(ledger.flow("exported")),
                f"{noun} that the destination confirmed.")
            yield counter(f"{name}_failed", "service stage reason", lost("failed", unit),
                f"{noun} refused for what they are.")
            yield counter(f"{name}_dropped", "service stage reason", lost("dropped", unit),
                f"{noun} given up for lack of room or time.")
            yield gauge(f"{name}_pending", "", count(ledger.held("pending")),
                f"{noun} in the journal that the destination has not confirmed yet.")
            yield gauge(f"{name}_set_aside", "", count(set_aside),
                f"The pending {unit} that the backend refuses while it takes others.")
            yield counter(f"{name}_retried", "", count(ledger.flow("retried")),
                f"{noun} queued again after they had failed, or had been kept in embedded mode.")
            yield counter(f"{name}_evicted", "", sum(lost("evicted", unit).values()),
                f"Failed {unit} that were deleted for room.")
        yield gauge("last_loss_timestamp_seconds", "service outcome stage reason",
            {(each.service, *each.kind): each.last_at for each in losses},
            "When the latest loss was counted, or 0. Alert on this: a loss may precede a scrape.")
        oldest = self._reader.oldest_pending() if ledger.held("pending").spans else None
        yield gauge("oldest_pending_age_seconds", "", time.time() - oldest if oldest else 0,
            "How long ago the oldest pending span arrived, or 0.")

    def _sidecar(self, ledger: Counters) -> Iterator[Metric]:
        database, health = self._journal.database, self._backend or Health()
        outage = health.outage
        yield gauge("build_info", "version", {(__version__,): 1},
            "The sidecar's version.")
        yield gauge("embedded_mode", "", self._backend is None,
            "1 if no backend is set, so that the journal is the destination.")
        yield counter("backend_errors", "cause",
            {(cause,): n for cause, n in health.errors.copy().items()},
            "Requests to the backend that failed, retried ones included.")
        yield gauge("backend_failing", "cause",
            {(cause.label,): bool(outage and outage.cause is cause) for cause in Cause},
            "1 for the cause while the backend refuses all requests, so that runs stay pending.")
        yield counter("requests_refused", "reason",
            {(reason,): n for reason, n in dict(self._refused_requests).items()},
            "Whole requests that a door refused. The client was told.")
        yield gauge("journal_bytes", "", database.file_bytes(),
            "The size of the journal's files, which stays under --max-disk.")
        yield gauge("journal_undelivered_bytes", "",
            ledger.held("pending").size + ledger.held("failed").size,
            "The room that pending and failed spans take.")
        yield gauge("journal_capacity_bytes", "", self._journal.budget.capacity,
            "The room for runs: --max-disk less what the write-ahead log may need.")
        yield gauge("journal_writable", "", database.problem is None,
            "0 from a failed write to the journal until one succeeds.")
        yield gauge("last_journal_damage_timestamp_seconds", "", ledger.named("last_damage"),
            "When a damaged journal was last kept aside and salvaged, or 0.")
        yield counter("journal_unreadable_runs", "", ledger.named("unreadable"),
            "Runs whose spans a salvage could not read. The pending ones also count as failed.")

    def _runs(self) -> Iterator[Metric]:
        totals = self._totals
        runs, codes, models, tools = totals.runs, totals.codes, totals.models, totals.tools
        yield counter("runs", f"{runs.labels} status", _by_status(runs),
            "Runs by outcome.")
        yield counter("run_codes", codes.labels, _field(codes),
            "Runs that ended with a code, such as an exception class, empty or superseded.")
        yield gauge("last_run_code_timestamp_seconds", codes.labels,
            {labels: int(each.updated_at) for labels, each in codes.series().items()},
            "When the latest such run arrived. Alert on this: the counter is born at 1.")
        yield histogram("run_duration_seconds", runs.labels, runs.cells(),
            "How long runs took, pauses included.")
        yield counter("model_calls", f"{models.labels} status", _by_status(models),
            "Model calls by outcome.")
        yield histogram("model_duration_seconds", models.labels, models.cells(),
            "How long model calls took.")
        yield counter("tool_calls", f"{tools.labels} status", _by_status(tools),
            "Tool attempts by outcome.")
        yield histogram("tool_duration_seconds", tools.labels, tools.cells(),
            "How long tool attempts took.")
        yield counter("skill_loads", totals.skill_loads.labels, _field(totals.skill_loads),
            "Calls of Fevex's skill loader, by agent.")

    def _open_runs(self, ledger: Counters) -> Iterator[Metric]:
        now, found = time.time_ns(), self._reader.open_ages()
        names = [(label(each.service), label(each.name)) for each in islice(found, _MAX_OPEN_NAMES)]
        names += [(OVERFLOW, OVERFLOW)] * (len(found) - len(names))
        runs, run_ages, span_ages = (defaultdict[Values, float](float) for _ in range(3))
        for labels, each in zip(names, found, strict=True):
            runs[labels] += each.runs
            run_ages[labels] = max(run_ages[labels], (now - each.oldest_started_at) / 1e9)
            span_age = (now - (each.oldest_span_started_at or now)) / 1e9
            span_ages[labels] = max(span_ages[labels], span_age)
        yield gauge("open_runs", "service name", runs,
            "Runs that have been running for more than a moment.")
        yield gauge("open_run_age_seconds", "service name", run_ages,
            "How long the oldest of them has been running.")
        yield gauge("open_span_age_seconds", "service name", span_ages,
            "The longest that one of them has been in the same innermost span.")
        yield counter("runs_lost_with_host", "service", _of_services(ledger, "lost_with_host"),
            "Open runs that the sidecar ended as host_lost, since their host fell silent.")
        yield gauge("last_host_loss_timestamp_seconds", "service",
            _of_services(ledger, "last_host_loss"),
            "When it last did so, or 0.")

    def _usage(self) -> Iterator[Metric]:
        totals = self._totals
        by_model, uses = totals.tokens.labels, totals.tokens.cells()
        compactions = totals.compactions

        def tokens(field: str, *kind: str) -> dict[Values, float]:
            return {(*key, *kind): n for key, cell in uses.items() if (n := getattr(cell, field))}

        yield counter("tokens", f"{by_model} type",
            tokens("input", "input") | tokens("output", "output"),
            "Tokens of model calls, each counted once. type is input or output.")
        yield counter("cached_tokens", f"{by_model} type",
            tokens("cache_read", "read") | tokens("cache_write", "write"),
            "The part of the input tokens that went through a cache. type is read or write.")
        yield counter("reasoning_tokens", by_model, tokens("reasoning"),
            "The part of the output tokens spent on reasoning.")
        yield counter("model_calls_without_usage", by_model, tokens("calls_without_usage"),
            "Completed model calls that reported no usage, so that token totals fall short.")
        yield counter("cost", totals.costs.labels, _field(totals.costs),
            "The cost that runtimes reported, each amount counted once.")
        yield counter("compactions", compactions.labels, _field(compactions, "count"),
            "Context compactions, from traces.")
        yield counter("compaction_saved_tokens", compactions.labels,
            _field(compactions, "saved_tokens"),
            "Tokens before less tokens after, where a compaction gave both.")
        yield counter("compaction_removed_messages", compactions.labels,
            _field(compactions, "removed_messages"),
            "Messages that compactions removed.")

    def _hosts(self, ledger: Counters) -> Iterator[Metric]:
        services = set(ledger.services())
        heard: dict[Values, float] = {
            (service,): at
            for service, at in self._plugins.last_heard.copy().items() if service in services
        }
        instances = [each for each in self._plugins.instances() if (each.service,) in heard]
        uptimes = dict.fromkeys(heard, 0.0)
        for service, _, report in instances:
            if not report.ephemeral:
                uptimes[service,] = max(uptimes[service,], report.uptime_seconds)

        def of_live(value: Callable[[Report], float]) -> Samples:
            sums = dict.fromkeys(heard, 0.0)
            for each in instances:
                sums[each.service,] += value(each.report) if each.is_live else 0
            return sums

        yield counter("runtime_compactions", "service", _of_services(ledger, "compactions"),
            "Compactions by the runtime's own count. Never add it to runtrace_compactions_total.")
        yield counter("runtime_compaction_saved_tokens", "service",
            _of_services(ledger, "saved_tokens"),
            "Tokens saved, by the runtime's own count.")
        yield counter("runtime_compaction_removed_messages", "service",
            _of_services(ledger, "removed_messages"),
            "Messages removed, by the runtime's own count.")
        yield counter("plugin_errors", "service", _of_services(ledger, "plugin_errors"),
            "Faults of a plugin or an adapter that were kept from the host.")
        yield gauge("plugin_instances", "service", of_live(lambda report: 1),
            "Plugins heard from in the last 30 seconds.")
        yield gauge("plugin_queued_runs", "service", of_live(lambda report: report.queued),
            "Finished runs, and parts of open ones, that wait in those plugins.")
        yield gauge("plugin_open_runs", "service", of_live(lambda report: report.open_runs),
            "Runs that have started in those hosts and not ended.")
        yield gauge("plugin_paused_runs", "service", of_live(lambda report: report.paused_runs),
            "The open runs that are paused, where the runtime shows it.")
        yield gauge("plugin_spool_failing", "service", of_live(lambda report: report.spool_failing),
            "Those plugins whose spool is full or cannot be written, so that they use memory.")
        yield gauge("plugin_last_heartbeat_timestamp_seconds", "service", heard,
            "When a plugin of the service last reported.")
        yield gauge("plugin_uptime_seconds", "service", uptimes,
            "The longest uptime of a plugin, outside browsers, that has not said goodbye.")
    # fmt: on


def _of_services(ledger: Counters, name: str) -> Samples:
    return {(service,): ledger.named(name, service) for service in ledger.services()}
