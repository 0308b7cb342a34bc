"""One table of queue scenarios for both plugins, so that they cannot drift apart.

Each plugin runs in a process of its own, and speaks to a real sidecar.
"""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backend import Reply
from tests.support.programs import javascript
from tests.support.relay import Relay
from tests.support.runs import CANARY, a_run, a_span, recorded, some_runs
from tests.support.sidecar import clean_env
from tests.support.waiting import until

HERE = Path(__file__).parent
QUEUE_FULL = ("dropped", "plugin", "queue_full")


class Host:
    def __init__(self, command, options, env):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [*command, json.dumps(options)],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            env=env,
        )

    def __call__(self, command, argument=None):
        print(json.dumps([command, argument]), file=self.process.stdin, flush=True)
        result, self.took = json.loads(self.process.stdout.readline())
        return result

    def counts(self):
        stats = self("stats")
        return (
            stats["exported"],
            stats["failed"],
            stats["dropped"],
            stats["queued"] + stats["active"],
        )

    def end(self):
        """Let the script reach its end, and return its log."""
        _, log = self.process.communicate(timeout=15)
        assert self.process.returncode == 0, log
        return log


@pytest.fixture(params=["python", "node"])
def new_host(request):
    made = []
    command = [sys.executable, HERE / "python_driver.py"]
    if request.param == "node":
        command = [javascript(), HERE / "node_driver.mjs"]

    def door(sidecar):
        return sidecar.grpc if request.param == "python" else sidecar.url

    def make(target, env=None, **options):
        endpoint = f"http://{target.address}" if isinstance(target, Relay) else door(target)
        made.append(Host(command, {"endpoint": endpoint} | options, clean_env(**(env or {}))))
        return made[-1]

    make.door = door
    yield make
    for host in made:
        with host.process:
            host.process.kill()


def test_runs_are_sent_without_a_flush(new_host, stack):
    host = new_host(stack.sidecar, env={"OTEL_SERVICE_NAME": stack.service})
    host("export", some_runs(3))
    until(lambda: len(stack.spans()) == 3, timeout=5)
    assert host("flush", 5) is True
    assert host.counts() == (3, 0, 0, 0)


def test_700_runs_into_a_queue_of_25_with_the_sidecar_away(new_host, new_sidecar):
    sidecar = new_sidecar(start=False)
    host = new_host(sidecar, maxQueued=25, retainedFailures=2)
    runs = some_runs(700)
    host("export", runs)
    assert host("flush", 0.3) is False
    assert 0.29 < host.took < 3
    assert host.counts() == (0, 0, 675, 25)
    assert host("stats")["failures"] == [[run["runId"], "queue_full"] for run in runs[-2:]]

    sidecar.start()
    assert host("flush", 20) is True
    assert host.counts() == (25, 0, 675, 0)
    assert sidecar.metrics().losses() == {QUEUE_FULL: 675}
    kept = {run["runId"] for run in sidecar.get("/v1/runs")["runs"]}
    assert kept == {run["runId"] for run in runs[:25]}

    sidecar.kill()
    host("export", some_runs(26))
    sidecar.start()
    assert host("flush", 20) is False
    assert host("flush", 20) is True
    assert sidecar.metrics().losses() == {QUEUE_FULL: 676}
    assert sidecar.metrics()("traces_exported_total") == 50


def test_the_queue_is_bounded_by_bytes_too(new_host, new_sidecar):
    sidecar = new_sidecar(start=False)
    host = new_host(sidecar, maxQueuedBytes=100_000)
    host("export", some_runs(5, sessionId="é" * 15_000))
    host("export", some_runs(1, sessionId="x" * 120_000))
    assert host.counts() == (0, 1, 2, 3)
    sidecar.start()
    host("flush", 20)
    assert sidecar.metrics().losses() == {QUEUE_FULL: 2, ("failed", "plugin", "too_large"): 1}


def test_a_burst_of_50_000_spans_loses_nothing(new_host, sidecar, backend):
    host = new_host(sidecar)
    host("export", some_runs(5000, spans=9))
    assert host("flush", 60) is True
    assert not sidecar.drained().losses()
    assert len(backend.spans()) == 50_000


def test_a_hanging_sidecar_holds_up_neither_flush_nor_the_runs(new_host, sidecar, backend):
    host = new_host(sidecar, timeout=0.2)
    sidecar.process.send_signal(signal.SIGSTOP)
    host("export", some_runs(10))
    assert host("flush", 1) is False
    assert host.took < 4
    sidecar.process.send_signal(signal.SIGCONT)
    assert host("flush", 20) is True
    assert sidecar.drained()("traces_received_total") == len(backend.spans()) == 10


def test_a_lost_acknowledgement_doubles_neither_runs_nor_rejections(new_host, sidecar, backend):
    with Relay(new_host.door(sidecar)) as relay:
        host = new_host(relay, timeout=0.5, concurrency=1)
        host("export", [taken := a_run()])
        assert host("flush", 20) is True
        relay.loses_replies = True
        host("export", [a_run(), taken | {"status": "failed"}])
        until(lambda: sidecar.metrics()("traces_received_total") == 3)
        relay.loses_replies = False
        assert host("flush", 20) is False
    assert host.counts() == (2, 1, 0, 0)
    assert host("stats")["failures"] == [[taken["runId"], "conflict"]]
    metrics = sidecar.drained()
    assert metrics("traces_duplicate_total") >= 1
    assert metrics.losses() == {("failed", "sidecar", "conflict"): 1}
    assert len(backend.spans()) == 2


def test_a_host_frozen_past_every_timeout_resumes_with_no_loss_or_duplicate(
    new_host, sidecar, backend
):
    host = new_host(sidecar, timeout=0.3)
    sidecar.process.send_signal(signal.SIGSTOP)
    host("export", some_runs(1500))
    until(lambda: host("stats")["active"])
    host.process.send_signal(signal.SIGSTOP)
    sidecar.process.send_signal(signal.SIGCONT)
    # A restart outlasts the call's deadline, and breaks its connection too.
    sidecar.terminate()
    sidecar.start()
    host.process.send_signal(signal.SIGCONT)
    assert host("flush", 20) is True
    assert sidecar.drained()("traces_received_total") == len(backend.run_ids()) == 1500


def test_a_batch_that_is_too_large_for_the_sidecar_is_split(new_host, new_sidecar):
    sidecar = new_sidecar("--max-disk", "8MiB", start=False)
    host = new_host(sidecar)
    # Any two are too large together, and they pile up until the sidecar is there.
    host("export", some_runs(12, spans=1300, sessionId="s" * 250))
    sidecar.start()
    assert host("flush", 20) is True
    metrics = sidecar.metrics()
    assert metrics("requests_refused_total", reason="too_large") >= 1
    assert metrics("traces_exported_total") == 12


def test_drops_are_heard_of_while_a_full_journal_refuses_the_runs(new_host, new_sidecar, backend):
    backend.behaviour = lambda body: Reply(503)
    sidecar = new_sidecar("--max-disk", "8MiB", backend=backend)
    for size in (200, 10, 1):
        while sidecar.post(some_runs(size, agentName="n" * 250, code="c" * 250)).status_code == 200:
            pass
    host = new_host(sidecar, maxQueued=50)
    host("export", some_runs(53))
    until(lambda: sidecar.metrics().losses() == {QUEUE_FULL: 3})
    backend.heal()
    until(lambda: host.counts() == (50, 0, 3, 0))


def test_shutdown_counts_what_is_left_and_logs_what_it_cannot_report(new_host, new_sidecar):
    host = new_host(new_sidecar(start=False), spoolDir=False)
    host("export", some_runs(4))
    assert host("shutdown", 0.1) is False
    host("export", some_runs(1))
    assert host.counts() == (0, 0, 5, 0)
    assert "4 dropped (shutdown)" in host.end()


def test_a_script_that_ends_delivers_and_says_goodbye(new_host, stack):
    stack.plugin.shutdown()
    host = new_host(stack.sidecar, service=stack.service)
    host("export", some_runs(1200))
    assert host.end() == ""
    metrics = stack.sidecar.metrics()
    assert metrics("runs_total", service=stack.service) == 1200
    assert metrics("plugin_last_heartbeat_timestamp_seconds", service=stack.service) > 0
    assert metrics("plugin_instances", service=stack.service) == 0


@pytest.mark.parametrize("state", ["away", "hanging"])
def test_a_script_ends_by_itself_whatever_the_sidecar_does(state, new_host, new_sidecar):
    sidecar = new_sidecar(start=state == "hanging")
    host = new_host(sidecar, timeout=60, spoolDir=False)
    if sidecar.process:
        sidecar.process.send_signal(signal.SIGSTOP)
    host("export", some_runs(2))
    assert "2 dropped (shutdown)" in host.end()


def test_an_idle_plugin_sends_heartbeats(new_host, stack):
    stack.plugin.shutdown()
    new_host(stack.sidecar, service=stack.service)
    until(lambda: stack.sidecar.metrics()("plugin_instances", service=stack.service))


def test_the_token_and_the_content_option(new_host, new_sidecar, backend):
    sidecar = new_sidecar("--token", "s3cret", "--content", "all", backend=backend)
    runs = recorded("*content-on") + recorded("team-free-text")
    closed = new_host(sidecar, env={"RUNTRACE_TOKEN": "s3cret"})
    closed("export", runs)
    assert closed("flush", 20) is True
    sidecar.drained()
    assert CANARY.encode() not in b"".join(backend.accepted)

    content = [{"kind": kind, "value": f"{kind}!"} for kind in ("model.output", "error.message")]
    opened = new_host(sidecar, token="s3cret", content=["model.output"])
    opened("export", [a_run(spans=[a_span(kind="model", content=content)])])
    assert opened("flush", 20) is True
    sidecar.drained()
    assert b"model.output!" in backend.accepted[-1]
    assert b"error.message!" not in backend.accepted[-1]


def test_an_empty_endpoint_means_the_default(new_host, stack):
    host = new_host(stack.sidecar, endpoint="", env=stack.env)
    host("export", some_runs(1))
    assert host("flush", 20) is True


def test_a_disabled_plugin_does_nothing(new_host, stack):
    host = new_host(stack.sidecar, service=stack.service, env={"RUNTRACE_DISABLED": "true"})
    host("export", some_runs(2))
    assert host("flush", 5) is True
    assert (host.counts(), host.end(), stack.spans()) == ((0, 0, 0, 0), "", [])
