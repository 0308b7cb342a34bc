import random
from collections import Counter

import pytest

from runtrace.contract import ids
from tests.support.backend import Reply
from tests.support.programs import Jaeger, Prometheus, Server, program
from tests.support.runs import ROOT, recorded, some_runs
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.backends


class Gateway(Server):
    def __init__(self, folder, backend):
        self.ports = {name: free_port() for name in ("GRPC", "HTTP", "METRICS")}
        self.url = f"http://127.0.0.1:{self.ports['HTTP']}"
        env = {f"GATEWAY_{name}_PORT": str(port) for name, port in self.ports.items()}
        env |= {"GATEWAY_DATA_DIR": str(folder / "queue"), "GATEWAY_BACKEND": backend}
        command = [program("otelcol"), "--config", ROOT / "deploy/otel-gateway.yml"]
        super().__init__(folder, command, self.url, env)


def test_what_the_gateway_drops_raises_an_alert_but_what_it_retries_does_not(
    new_sidecar, new_backend, tmp_path
):
    backend = new_backend("grpc")
    gateway = Gateway(tmp_path / "gateway", backend.url)
    sidecar = new_sidecar(env={"OTEL_EXPORTER_OTLP_ENDPOINT": gateway.url})
    metrics = f"127.0.0.1:{gateway.ports['METRICS']}"

    def alerts():
        prometheus.wait_for_evaluations()
        return {each["alertname"] for each in prometheus.alerts()}

    with Prometheus(tmp_path / "prometheus", [sidecar], gateways=[metrics]) as prometheus:
        backend.behaviour = lambda body: Reply(503)
        with gateway:
            sidecar.send(some_runs(3))
            until(lambda: prometheus.values("otelcol_exporter_queue_size") == [1])
            assert alerts() == {"RunTraceGatewayBacklog"}
            backend.heal()
            until(lambda: prometheus.values("otelcol_exporter_sent_spans_total") == [3])
            assert alerts() == set()

            backend.behaviour = lambda body: Reply(401)
            sidecar.send(some_runs(5))
            until(lambda: prometheus.values("otelcol_exporter_send_failed_spans_total") == [5])
            assert alerts() == {"RunTraceGatewayDroppedSpans"}
            assert (sidecar.drained().losses(), len(backend.spans())) == ({}, 3)
        until(lambda: "RunTraceGatewayDown" in alerts())


def test_three_sidecars_a_kill_and_a_gateway_outage_leave_every_tree_whole(new_sidecar, tmp_path):
    runs = recorded()
    random.Random(3).shuffle(runs)
    jaeger = Jaeger(tmp_path / "jaeger")
    gateway = Gateway(tmp_path / "gateway", jaeger.otlp["grpc"])
    grpc, http = gateway.ports["GRPC"], gateway.ports["HTTP"]
    sidecars = [
        new_sidecar(
            env={
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            }
        )
        for port, protocol in ((grpc, "grpc"), (http, "http/protobuf"), (grpc, "grpc"))
    ]

    def spread(some):
        for number, run in enumerate(some):
            sidecars[number % 3].send(run)

    # Jaeger is not up yet, so the gateway is killed with all that it acknowledged still queued.
    with gateway:
        spread(runs[:60])
        assert [sidecar.drained()("traces_exported_total") for sidecar in sidecars] == [20] * 3
    spread(runs[60:])
    until(lambda: all(sidecar.metrics()("backend_errors_total") for sidecar in sidecars))
    sidecars[0].kill()
    sidecars[0].start()

    sizes, arrived = Counter(), {run["runId"] for run in runs}
    for run in runs:
        sizes[run.get("rootRunId", run["runId"])] += 1 + len(run["spans"])
    with jaeger, gateway:
        assert not any(sidecar.drained().losses() for sidecar in sidecars)
        for root, size in sizes.items():
            spans = jaeger.trace(ids.trace_id(root).hex(), size)["spans"]
            known = {span["spanID"] for span in spans}
            assert len(spans) == len(known) == size
            tops = [s for s in spans if not any(r["spanID"] in known for r in s["references"])]
            # Some recordings lack their coordinator.
            assert len(tops) == 1 or root not in arrived
