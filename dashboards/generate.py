"""Writes the Grafana dashboards beside this file. Run it with `make dashboards`."""

import json
import re
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, tempo, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import (
    DataSourceRef,
    GraphDrawStyle,
    LegendDisplayMode,
    LegendPlacement,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
)

METRICS = DataSourceRef("prometheus", "${datasource}")
SIDECARS = 'job=~"$job", instance=~"$instance"'
SERVICES = f'{SIDECARS}, service=~"$service"'
UNITS = {"runs": "traces", "spans": "spans"}
MIN_STEP = "1m"
"""Prometheus' default interval between evaluations, so that no step lacks one."""


def series(name: str, scope: str = SERVICES, where: str = "") -> str:
    return f"runtrace_{name}{{{scope}{where and ', ' + where}}}"


def gain(
    name: str, by: str = "", scope: str = SERVICES, where: str = "", over: str = "$__interval"
) -> str:
    """What a counter gained, first values included. alerts.yml records it, and says why."""
    labels = ", ".join(filter(None, (scope, f'metric="{name}"', where)))
    return f"sum by ({by}) (sum_over_time(runtrace:counter:gain{{{labels}}}[{over}]))"


def p95(name: str, by: str, where: str = "") -> str:
    name, by, over = f"{name}_seconds_bucket", f"le, {by}", "$__rate_interval"
    # The scraped series supply the buckets that gained nothing, and the exemplars.
    empty = f"0 * sum by ({by}) (last_over_time({series(name, where=where)}[{over}]))"
    return f"histogram_quantile(0.95, {gain(name, by, where=where, over=over)} or {empty})"


def panel(
    title: str, description: str, unit: str, *queries: str | tuple[str, str], single: bool = False
) -> Any:
    """A query's legend is the labels that it groups by, unless it comes as (legend, query)."""
    built: Any = stat.Panel().span(6).height(4) if single else timeseries.Panel().span(12).height(8)
    built.title(title).description(description).unit(unit).datasource(METRICS).min(0)
    for letter, query in zip("ABCD", queries, strict=False):
        legend, expression = query if isinstance(query, tuple) else (_legend(query), query)
        target = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter)
        built.with_target(
            (target.instant() if single else target).exemplar("_bucket" in expression)
        )
    return built


def counts(title: str, description: str, *queries: str | tuple[str, str]) -> Any:
    """A bar for each step, and the sum over the whole range in the legend."""
    legend = common.VizLegendOptions().show_legend(True).placement(LegendPlacement.BOTTOM)
    legend.display_mode(LegendDisplayMode.LIST).calcs(["sum"])
    built = panel(title, description, "short", *queries).interval(MIN_STEP).no_value("None")
    return built.draw_style(GraphDrawStyle.BARS).fill_opacity(60).legend(legend)


def _legend(query: str) -> str:
    grouping = re.search(r"by \((.*?)\)", query)
    labels = re.findall(r"\w+", grouping[1]) if grouping else []
    return " ".join(f"{{{{{label}}}}}" for label in labels if label != "le")


def board(uid: str, title: str, panels: list[Any]) -> dashboard.Dashboard:
    built = dashboard.Dashboard(f"RunTrace / {title}").uid(uid).tags(["runtrace"]).readonly()
    built.time("now-1h", "now").refresh("30s").tooltip(DashboardCursorSync.CROSSHAIR)
    built.link(
        dashboard.DashboardLink("RunTrace").type(DashboardLinkType.DASHBOARDS).tags(["runtrace"])
    )
    source = dashboard.DatasourceVariable("datasource").label("Data source")
    built.with_variable(source.type("prometheus"))
    for name, query in (
        ("job", "runtrace_build_info"),
        ("instance", 'runtrace_build_info{job=~"$job"}'),
        ("service", series("last_loss_timestamp_seconds", SIDECARS)),
    ):
        variable = dashboard.QueryVariable(name).label(name.title()).datasource(METRICS)
        variable.query(f"label_values({query}, {name})").multi(True).include_all(True)
        variable.all_value(".+").current(VariableOption(text="All", value="$__all"))
        built.with_variable(variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for number, each in enumerate(panels, 1):
        built.with_panel(each.id(number))
    return built


def export_health() -> dashboard.Dashboard:
    # Not vector(0), which would also show while the recording rules are not loaded.
    zero = f"0 * sum(runtrace:sidecar:info{{{SIDECARS}}})"

    def lost(outcome: str, scope: str = SERVICES) -> list[tuple[str, str]]:
        return [
            (noun, f"{gain(f'{unit}_{outcome}_total', scope=scope, over='$__range')} or {zero}")
            for noun, unit in UNITS.items()
        ]

    def flow(name: str) -> tuple[str, str]:
        return name, f"{gain(f'spans_{name}_total', scope=SIDECARS)} or {zero}"

    def per_sidecar(name: str) -> str:
        return f"max by (instance) ({series(name, SIDECARS)})"

    def per_service(name: str) -> str:
        return f"sum by (service) ({series(name)})"

    why = "service, stage, reason"
    latest = f"max by (outcome, {why}) ({series('last_loss_timestamp_seconds')} > 0)"
    share = f"{per_sidecar('journal_undelivered_bytes')} / {per_sidecar('journal_capacity_bytes')}"
    pending = [
        (noun, f"sum({series(f'{unit}_pending', SIDECARS)})") for noun, unit in UNITS.items()
    ]
    # fmt: off
    return board("runtrace-health", "Export health", [
        panel("Dropped", "Given up in this range.", "short", *lost("dropped"), single=True),
        panel("Failed", "Refused in this range.", "short", *lost("failed"), single=True),
        panel("Evicted", "Failed, and then deleted for room.", "short", *lost("evicted", SIDECARS),
              single=True),
        panel("Pending", "On disk, not yet confirmed.", "short", *pending, single=True),
        counts("Dropped, by stage and reason", "Spans that never reached a sidecar.",
               gain("spans_dropped_total", why)),
        counts("Failed, by stage and reason", "Spans refused for what they are.",
               gain("spans_failed_total", why)),
        panel("Time since the last loss", "By the sidecar's clock.", "s",
              f"time() - {latest}").no_value("Never"),
        counts("Received against exported", "Spans. The two meet while the backend keeps up.",
               flow("received"), flow("exported"), flow("deferred")),
        panel("Backlog", "Pending spans per sidecar, and those that are set aside.", "short",
              per_sidecar("spans_pending"),
              ("{{instance}} set aside", per_sidecar("spans_set_aside"))),
        panel("Backlog age", "How long the oldest pending span has waited.", "s",
              per_sidecar("oldest_pending_age_seconds")),
        panel("Backend failing", "Sidecars whose backend keeps their spans pending, by cause.",
              "short", f"sum by (cause) ({series('backend_failing', SIDECARS)}) > 0"
              ).no_value("None"),
        counts("Backend errors", "Failed requests to the backend, by cause.",
               gain("backend_errors_total", "cause", SIDECARS)),
        panel("Journal: undelivered share", "At 100%, new runs are refused.", "percentunit", share),
        panel("Journal: size on disk", "History fills it up to --max-disk, which is normal.",
              "bytes", per_sidecar("journal_bytes")),
        panel("Plugin queues", "Finished runs that wait in their hosts.", "short",
              per_service("plugin_queued_runs")),
        panel("Open runs", "Runs that have started and not ended.", "short",
              per_service("plugin_open_runs")),
        panel("Longest open span", "How long a run has been in the same innermost span.", "s",
              f"max by (service, name) ({series('open_span_age_seconds')})").no_value("None"),
        counts("Runs lost with their host", "Open runs that ended as host_lost.",
               gain("runs_lost_with_host_total", "service")),
        panel("Plugins", "Instances heard from in the last 30 seconds.", "short",
              per_service("plugin_instances")),
        panel("Failing spools", "Plugins whose runs wait in memory only.", "short",
              per_service("plugin_spool_failing")),
    ])
    # fmt: on


def agents() -> dashboard.Dashboard:
    runs, requests = 'kind!="request"', 'kind="request"'
    failing = gain("tool_calls_total", "tool", where='status="failed"')
    trace = dashboard.Panel().type("traces").title("Trace").span(24).height(16)
    trace.description("Follow an exemplar, or paste a trace id into the box at the top.")
    # Jaeger's data source reads the same `query` field as Tempo's.
    trace.datasource(DataSourceRef(uid="${traces}"))
    trace.with_target(tempo.Dataquery().ref_id("A").query("${trace_id}"))
    # fmt: off
    built = board("runtrace-agents", "Agents", [
        counts("Runs by outcome", "Agents, workflows and teams.",
               gain("runs_total", "status", where=runs)),
        counts("Failure codes", "Why runs failed.",
               gain("run_codes_total", "name, code", where='status="failed"')),
        panel("Run latency, p95", "Pauses included. Each dot leads to a trace.", "s",
              p95("run_duration", "name", runs)),
        panel("Model latency, p95", "Each dot leads to a trace.", "s",
              p95("model_duration", "model")),
        counts("Tokens", "Each counted once.", gain("tokens_total", "model, type")),
        counts("Cost", "Each amount counted once.", gain("cost_total", "name, currency")),
        panel("Slowest tools, p95", "Each dot leads to a trace.", "s",
              f"topk(10, {p95('tool_duration', 'tool')})"),
        panel("Failing tools", "The share of attempts that failed.", "percentunit",
              f"topk(10, {failing} / {gain('tool_calls_total', 'tool')})"
              ).interval(MIN_STEP).no_value("None"),
        counts("Compactions", "From traces.", gain("compactions_total", "name")),
        counts("Tokens saved by compaction", "Tokens before less tokens after.",
               gain("compaction_saved_tokens_total", "name")),
        counts("nom outcomes per component", "Requests by status.",
               gain("runs_total", "name, status", where=requests)),
        counts("nom codes per component", "Such as empty, superseded and invalid-output.",
               gain("run_codes_total", "name, code", where=requests)),
        trace,
    ])
    # fmt: on
    source = dashboard.TextBoxVariable("traces").label("Jaeger or Tempo data source UID")
    built.with_variable(source.default_value("traces"))
    return built.with_variable(dashboard.TextBoxVariable("trace_id").label("Trace id"))


for name, builder in (("export-health", export_health()), ("agents", agents())):
    model = json.loads(JSONEncoder().encode(builder.build()))
    Path(__file__).with_name(f"{name}.json").write_text(json.dumps(model, indent=1) + "\n")
