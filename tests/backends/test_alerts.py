import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from runtrace.contract.refusals import LOSSES
from runtrace_sidecar.exporter.outcomes import Cause
from tests.support.environments import passes
from tests.support.programs import Prometheus, Server, program, write_json
from tests.support.runs import ROOT, a_run, a_span, some_runs
from tests.support.waiting import free_port, until

DASHBOARDS = ROOT / "dashboards"
GROUPS = yaml.safe_load((DASHBOARDS / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
RUNBOOK = (ROOT / "docs/runbook.md").read_text()
# A test of the docs keeps this page equal to a live scrape.
SERIES = re.findall(
    r"^\| `(runtrace_\w+)` \| (\w+) \| (.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.M
)


@pytest.mark.backends
def test_the_rules_pass_their_tests():
    passes(program("promtool"), "test", "rules", *DASHBOARDS.glob("*_test.yml"))


def test_the_rules_and_the_runbook_name_only_series_that_there_are():
    text = RUNBOOK + "".join(rule["expr"] for rule in RULES)
    assert set(re.findall(r"\bruntrace_\w+\b(?![.])", text)) <= {name for name, _, _ in SERIES}


def test_the_rules_keep_every_label_of_every_counter():
    [rule] = [each for each in RULES if each.get("record") == "runtrace:counter:value"]
    kept = re.findall(r"\w+", re.search(r"max by \((.*?)\)", rule["expr"], re.DOTALL)[1])
    labels = " ".join(labels for _, kind, labels in SERIES if kind != "gauge")
    assert {"le", *re.findall(r"\w+", labels)} <= set(kept)


def test_the_runbook_covers_every_cause_and_every_reason_for_a_loss():
    words = [cause.name.lower() for cause in Cause] + [loss.reason for loss in LOSSES]
    assert [word for word in words if f"`{word}`" not in RUNBOOK] == []


def test_every_alert_has_a_test_and_a_runbook():
    alerts = {rule["alert"]: rule for rule in RULES if "alert" in rule}
    tests = (DASHBOARDS / "alerts_test.yml").read_text()
    assert set(re.findall(r'alertname="(\w+)"', tests)) == set(alerts)
    assert re.findall(r"^## (\w+)$", RUNBOOK, re.MULTILINE) == list(alerts)
    for name, rule in alerts.items():
        assert rule["labels"]["severity"] in ("critical", "warning")
        assert rule["annotations"].keys() == {"summary", "description", "runbook_url"}
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


@pytest.fixture
def webhook():
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts += json.loads(self.rfile.read(int(self.headers["content-length"])))[
                "alerts"
            ]
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.alerts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def alertmanager(folder, address, webhook):
    config = yaml.safe_load((ROOT / "deploy/alertmanager.yml").read_text())
    config["receivers"][0]["webhook_configs"] = [{"url": f"http://127.0.0.1:{webhook.server_port}"}]
    command = [
        program("prometheus-alertmanager", "alertmanager"),
        f"--config.file={write_json(folder / 'config.yml', config)}",
        f"--storage.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    return Server(folder, command, f"http://{address}/-/ready")


@pytest.mark.backends
def test_an_overflow_before_any_scrape_and_a_restart_reaches_a_webhook(
    new_sidecar, backend, new_plugin, webhook, tmp_path
):
    healthy, troubled = new_sidecar(backend=backend), new_sidecar(backend=backend, start=False)
    plugins = [new_plugin(healthy.grpc, "calm"), new_plugin(troubled.grpc, "shop", max_queued=25)]
    for trace in some_runs(100):
        for plugin in plugins:
            plugin.export(trace)
    troubled.start()
    assert [plugin.flush(20) for plugin in plugins] == [True, False]
    troubled.kill()
    troubled.start()

    address = f"127.0.0.1:{free_port()}"
    with (
        alertmanager(tmp_path / "alertmanager", address, webhook),
        Prometheus(tmp_path / "prometheus", [healthy, troubled], address) as prometheus,
    ):
        [alert] = until(lambda: webhook.alerts, 60)
        assert prometheus.values("up") == [1, 1]
        assert prometheus.alerts() == [alert["labels"]]
    assert alert["labels"]["alertname"] == "RunTraceExportsDropped"
    assert alert["labels"]["instance"] in troubled.metrics_url
    assert alert["annotations"]["description"] == "shop dropped runs at stage plugin: queue_full."


@pytest.mark.backends
def test_what_went_wrong_before_any_scrape_raises_its_alerts(new_sidecar, tmp_path):
    hanging, deserted = new_sidecar(), new_sidecar("--host-timeout", 1)
    hanging.send(some_runs(50, status="failed"))
    long_ago = {"status": "running", "startedAt": "2020-01-01T00:00:00Z"}
    for sidecar, spool_fails in ((hanging, True), (deserted, False)):
        report = json.dumps({"instance": "host", "openRuns": 1, "spoolFailing": spool_fails})
        running = a_run(
            part={"number": 1, "instance": "host"}, spans=[a_span(**long_ago)], **long_ago
        )
        assert sidecar.send([running], headers={"runtrace-report": report})["accepted"] == 1
    until(lambda: deserted.metrics()("runs_lost_with_host_total"))

    with Prometheus(tmp_path / "prometheus", [hanging, deserted]) as prometheus:
        until(lambda: prometheus.values("up") == [1, 1])
        prometheus.wait_for_evaluations()
        assert sorted(each["alertname"] for each in prometheus.alerts()) == [
            "RunTraceRunsFailing",
            "RunTraceRunsLostWithHost",
            "RunTraceSpanOpenTooLong",
            "RunTraceSpoolFailing",
        ]
