import json
import math
import re
import time

import pytest

from tests.support.backend import Reply
from tests.support.programs import Prometheus
from tests.support.runs import ROOT, a_run, a_span, some_runs
from tests.support.sidecar import runtrace
from tests.support.waiting import free_port, until

BOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "dashboards").glob("*.json"))]
PANELS = [panel for board in BOARDS for panel in board["panels"] if panel["type"] != "traces"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def test_the_dashboard_linters_rules():
    assert len(BOARDS) == 2
    for board in BOARDS:
        variables = {each["name"]: each for each in board["templating"]["list"]}
        assert board["editable"] is False
        assert variables["datasource"]["query"] == "prometheus"
        for name in ("job", "instance"):
            wanted = {"multi": True, "includeAll": True, "allValue": ".+", "refresh": 2}
            assert wanted.items() <= variables[name].items()
        for panel in board["panels"]:
            assert all(panel[key] for key in ("title", "description", "targets"))
            assert panel["datasource"]["uid"][2:-1] in variables
    for panel in PANELS:
        assert panel["fieldConfig"]["defaults"]["unit"] in (
            "short",
            "ops",
            "s",
            "bytes",
            "percentunit",
        )
    for query in QUERIES:
        scoped = query.count('{job=~"$job", instance=~"$instance"')
        assert len(re.findall(r"runtrace[_:]", query)) == scoped
        # They would miss a series' first value.
        assert not re.search(r"(rate|increase)\(|_total{", query)


def as_grafana_would(query, span="1m"):
    return re.sub(r"\$(job|instance|service)", ".+", re.sub(r"\$__\w+", span, query))


def query_of(title):
    [panel] = [each for each in PANELS if each["title"] == title]
    return panel["targets"][0]["expr"]


@pytest.mark.backends
def test_one_run_shows_in_full_and_once_across_a_restart_and_an_outage(sidecar, tmp_path):
    def spend(tokens, dollars):
        cost = {"amount": dollars, "currency": "USD"}
        call = a_span(kind="model", usage={"inputTokens": tokens}, cost=cost)
        sidecar.send([a_run(spans=[call])])

    def legends():
        """What Grafana adds up from the panel's steps, each far shorter than the outage."""
        prometheus.wait_for_evaluations()
        steps = {"start": started, "end": int(time.time()) + 1, "step": "1s"}
        for title in ("Tokens", "Cost", "Runs by outcome"):
            query = as_grafana_would(query_of(title), "999ms")
            [found] = prometheus.api("query_range", query=query, **steps)["result"]
            yield sum(float(value) for _, value in found["values"])

    started = int(time.time())
    spend(5_000_000, 13)
    with Prometheus(tmp_path / "prometheus", [sidecar]) as prometheus:
        until(lambda: prometheus.values("up") == [1])
        assert list(legends()) == [5_000_000, 13, 1]
        [latency] = prometheus.values(as_grafana_would(query_of("Run latency, p95")))
        assert 1.5 / 2 < latency < 1.5 * 2

        sidecar.kill()
        until(lambda: prometheus.values("up") == [0])
        prometheus.wait_for_evaluations()
        sidecar.start()
        spend(40, 2)
        until(lambda: prometheus.values("up") == [1])
        assert list(legends()) == [5_000_040, 15, 2]

        prometheus.stop()
        spend(2, 1)
        prometheus.start()
        until(lambda: prometheus.values("runtrace_cost_total") == [16])
        assert list(legends()) == [5_000_042, 16, 3]


@pytest.mark.backends
def test_every_panel_shows_something_from_real_traffic(new_sidecar, backend, new_plugin, tmp_path):
    sidecar = new_sidecar("--host-timeout", 3600, backend=backend)
    cut_off = new_sidecar(
        "--host-timeout", 1, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    )
    running = a_run(status="running", spans=[a_span()], part={"number": 1, "instance": "host"})
    for each in (sidecar, cut_off):
        each.send([running])
    backend.behaviour = lambda body: Reply(400) if b"poison" in body else None
    plugin = new_plugin(sidecar.grpc, "shop", max_queued=1)

    def traffic():
        assert runtrace("demo", "--to", sidecar.url).returncode == 0
        sidecar.send(
            [a_run(kind="request", agentName="table", code="empty"), a_run(agentName="poison")]
        )
        for trace in some_runs(20):
            plugin.export(trace)
        plugin.flush()

    with Prometheus(tmp_path / "prometheus", [sidecar, cut_off]) as prometheus:

        def is_empty(query):
            return all(map(math.isnan, prometheus.values(as_grafana_would(query))))

        empty, deadline = QUERIES, time.monotonic() + 45
        while empty and time.monotonic() < deadline:
            traffic()
            empty = list(filter(is_empty, empty))
        assert (empty, len(QUERIES)) == ([], 39)

        for variable in (each for board in BOARDS for each in board["templating"]["list"]):
            if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable.get("query") or ""):
                matching = {"match[]": as_grafana_would(found[1])}
                assert prometheus.api(f"label/{found[2]}/values", **matching)
        traces = {span.trace for span in backend.spans()}
        for query in (query for query in QUERIES if "_bucket" in query):
            found = prometheus.api("query_exemplars", query=as_grafana_would(query))
            assert traces & {e["labels"]["trace_id"] for each in found for e in each["exemplars"]}
