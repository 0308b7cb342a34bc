"""Runs that are open for long, or have many spans, go in parts."""

import asyncio
import gc
import signal
import subprocess
import sys
import weakref
from contextlib import ExitStack, contextmanager

import pytest

from runtrace.export import open_runs
from runtrace.recorder import context
from tests.support.hosts import PRELUDE, age_files, spool_folder, spooled_runs
from tests.support.otlp import outline
from tests.support.sidecar import clean_env
from tests.support.waiting import until

HANGS = f"""{PRELUDE}
with plugin.run("hangs") as run, run.step("research"):
    for name in ("first", "second"):
        with run.model("m") as call:
            call.usage(input_tokens=100)
        run.tool(name).end()
    with run.tool("third"):
        input()
    with run.model("m") as call:
        call.usage(input_tokens=5)
"""
QUICK = "import runtrace.export.open_runs as o; o.PART_SECONDS = 0.1"


@pytest.fixture
def quick_parts(monkeypatch):
    monkeypatch.setattr(open_runs, "PART_SECONDS", 0.05)


@contextmanager
def hanging_host(sidecar, source):
    env = clean_env(RUNTRACE_ENDPOINT=sidecar.grpc)
    with subprocess.Popen([sys.executable, "-c", source], env=env, stdin=subprocess.PIPE) as host:
        try:
            yield host
        finally:
            host.kill()


def running(sidecar):
    return sidecar.get("/v1/runs", status="running")["runs"]


def counts(sidecar):
    metrics = sidecar.drained()
    return [metrics(f"{name}_total") for name in ("runs", "model_calls", "tool_calls", "tokens")]


def test_a_run_that_hangs_shows_and_is_failed_when_its_host_is_killed(new_sidecar, backend):
    sidecar = new_sidecar("--host-timeout", "1", backend=backend)
    with hanging_host(sidecar, HANGS):
        [row] = until(lambda: running(sidecar))
        assert (row["name"], row["currentSpan"]["name"]) == ("hangs", "execute_tool third")
        assert counts(sidecar) == [0, 2, 2, 200]
    assert outline(backend.spans(7)) == [
        "invoke_agent hangs [failed host_lost]",
        "  step research [failed host_lost]",
        "    chat m",
        "    execute_tool first",
        "    chat m",
        "    execute_tool second",
        "    execute_tool third [failed host_lost]",
    ]


def test_a_host_that_comes_back_adds_to_its_lost_run(new_sidecar, backend):
    sidecar = new_sidecar("--host-timeout", "1", backend=backend)
    with hanging_host(sidecar, QUICK + HANGS) as host:
        until(lambda: running(sidecar))
        host.send_signal(signal.SIGSTOP)
        backend.spans(7)
        host.send_signal(signal.SIGCONT)
        host.communicate(b"\n", timeout=20)
    assert counts(sidecar) == [1, 3, 3, 205]
    assert not sidecar.metrics().losses()
    assert outline(backend.spans())[0] == "invoke_agent hangs [failed host_lost]"


def test_an_open_run_survives_a_kill_while_the_sidecar_is_away(new_sidecar, backend):
    sidecar = new_sidecar("--host-timeout", "1", backend=backend, start=False)
    with hanging_host(sidecar, QUICK + HANGS):
        until(lambda: spooled_runs(spool_folder(sidecar.grpc)))
    age_files(spool_folder(sidecar.grpc))
    sidecar.start()
    assert outline(backend.spans(7))[0] == "invoke_agent hangs [failed host_lost]"
    assert counts(sidecar) == [1, 2, 3, 200]


def test_parts_add_up_to_one_run(stack, quick_parts):
    plugin, service = stack.plugin, {"service": stack.service}

    def tokens():
        return stack.sidecar.metrics()("tokens_total", **service)

    with plugin.run("long") as run:
        with run.model("m") as call:
            call.usage(input_tokens=100)
            call.cost(1)
        until(lambda: tokens() == 100)
        call.usage(input_tokens=130)
        until(lambda: tokens() == 130)
        assert (plugin.stats().exported, plugin.stats().open_runs) == (0, 1)
        assert stack.sidecar.metrics()("plugin_open_runs", **service) == 1
        run.usage(input_tokens=200)
        run.cost(3)
    assert outline(stack.spans()) == ["invoke_agent long", "  chat m", "    late: m"]
    metrics = stack.sidecar.metrics()
    assert [metrics(f"{n}_total", **service) for n in ("runs", "model_calls", "cost")] == [1, 1, 3]
    assert (tokens(), plugin.stats().exported, plugin.stats().open_runs) == (200, 1, 0)


def test_a_run_sends_a_part_only_when_it_has_changed(new_sidecar, new_plugin, quick_parts):
    address = new_sidecar(start=False).grpc
    plugin = new_plugin(address)

    def names():
        return [run.name for run in spooled_runs(spool_folder(address))]

    plugin.run("idle").tool("t")
    busy = plugin.run("busy")
    for sent in range(1, 4):
        busy.tool("t")
        until(lambda: names().count("busy") >= sent)  # noqa: B023
    assert names().count("idle") == 1


def test_the_ending_gets_through_a_full_queue(new_sidecar, backend, new_plugin):
    sidecar = new_sidecar(backend=backend, start=False)
    plugin = new_plugin(sidecar.grpc, max_queued_bytes=100_000)
    with plugin.run("long") as run:
        for _ in range(5_900):
            run.tool("t").end()
    stats = plugin.stats()
    assert (stats.dropped, stats.queued + stats.active) == (0, 1)
    sidecar.start()
    assert not plugin.flush(20)
    metrics = sidecar.drained()
    assert (metrics("runs_total", status="completed"), metrics.losses()) == (1, {})
    assert 0 < metrics("spans_dropped_total", reason="queue_full") == 5_901 - len(backend.spans())
    assert running(sidecar) == []


@pytest.mark.parametrize(
    ("spans", "sidecar_is_up"),
    [(150_000, False), pytest.param(1_000_000, True, marks=pytest.mark.backends)],
)
def test_a_huge_run_keeps_the_hosts_memory_flat(spans, sidecar_is_up, new_sidecar, run_script):
    sidecar = new_sidecar(start=sidecar_is_up)
    source = f"""{PRELUDE}
sys.setswitchinterval(1000)  # Our threads run only when this one lets them.
before = peak_mib()
with plugin.run("long") as run:
    for _ in range({spans}):
        with run.model("a-model-with-a-long-name") as call:
            call.usage(input_tokens=1)
print(peak_mib() - before)
plugin.flush({60 * sidecar_is_up})
"""
    growth = float(run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc}).stdout)
    assert growth < (20 if sidecar_is_up else 8)
    if not sidecar_is_up:
        sidecar.start()
    until(lambda: counts(sidecar) == [1, spans, 0, spans])


def test_parts_that_waited_only_on_disk_arrive(new_sidecar, new_plugin):
    sidecar = new_sidecar(start=False)
    plugin = new_plugin(sidecar.grpc)
    with plugin.run("long") as run:
        for _ in range(15_000):
            run.tool("t", call_id="c" * 250).end()
    sidecar.start()
    assert plugin.flush(30)
    assert counts(sidecar) == [1, 0, 15_000, 0]


def test_thousands_of_spans_that_end_together_or_stay_open_arrive_once(stack):
    with stack.plugin.run("wide") as run:
        spans = [run.tool("t") for _ in range(6000)]
        for span in spans[:3500]:
            span.end()
    arrived = stack.spans()
    assert len({span.id for span in arrived}) == len(arrived) == 6001
    assert sum(span.code == "outlived_run" for span in arrived) == 2500


@pytest.mark.parametrize("kinds", [["run"], ["session", "run"], ["span"], ["session"]])
def test_a_job_that_reschedules_itself_keeps_no_earlier_round(stack, kinds):
    plugin, rounds, tasks = stack.plugin, [], asyncio.Queue()
    long = plugin.run("long")
    blocks = {"run": plugin.run, "session": plugin.session, "span": long.tool}

    async def job():
        with ExitStack() as entered:
            for kind in kinds:
                entered.enter_context(blocks[kind]("job"))
            rounds.append(weakref.ref(context.current()))
            if len(rounds) < 1200:
                return tasks.put_nowait(asyncio.create_task(job()))
            gc.collect()
            return [each() for each in rounds[1:10]]

    async def main():
        await job()
        while not (earlier := await tasks.get_nowait()):
            pass
        return earlier

    assert asyncio.run(main()) == [None] * 9
