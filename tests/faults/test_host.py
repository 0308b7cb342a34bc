"""What the Python plugin costs the program that holds it, and what it leaves alone."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtrace.export.delivery import HEARTBEAT_SECONDS
from runtrace.export.transport import Connection
from tests.support.backend import Reply
from tests.support.hosts import PRELUDE, spool_folder, spooled_runs
from tests.support.otlp import outline
from tests.support.runs import a_run
from tests.support.waiting import until


def test_runs_that_are_open_at_exit_are_sent_as_abandoned(stack, run_script):
    source = f"""{PRELUDE}
inside = threading.Event()
def stuck():
    with plugin.run("outer") as run, run.tool("t"), plugin.run("inner"):
        inside.set()
        threading.Event().wait()
threading.Thread(target=stuck, daemon=True).start()
inside.wait()
sys.exit(3)
"""
    result = run_script(source, stack.env)
    assert (result.returncode, result.stderr) == (3, "")
    assert outline(stack.spans()) == [
        "invoke_agent outer [cancelled abandoned]",
        "  execute_tool t [cancelled]",
        "    invoke_agent inner [cancelled abandoned]",
    ]


def test_a_burst_of_50_000_one_span_runs(sidecar, new_plugin):
    plugin = new_plugin(sidecar.grpc)
    for _ in range(50_000):
        plugin.run("a").end()
    assert plugin.flush(60)
    assert sidecar.drained()("traces_exported_total") == 50_000


def test_a_run_with_100_000_spans_arrives_whole_despite_an_outage_midway(
    sidecar, backend, new_plugin
):
    backend.behaviour = lambda body: Reply(503) if len(backend.headers) == 3 else None
    plugin = new_plugin(sidecar.grpc)
    with plugin.run("long") as run:
        for _ in range(100_000):
            run.tool("t").end()
    assert plugin.flush(60)
    assert sidecar.drained()("traces_exported_total") == 1
    spans = backend.spans()
    assert len(backend.accepted) > 3
    assert len({span.id for span in spans}) == len(spans) == 100_001


def test_importing_the_plugin_loads_no_server_code(run_script):
    source = f"{PRELUDE}\nwork('a')\nplugin.shutdown(0)\nprint(*sys.modules)"
    loaded = {
        name.split(".")[0]
        for name in run_script(source, {"RUNTRACE_DISABLED": "true"}).stdout.split()
    }
    assert "h2" in loaded
    assert not loaded & {
        "grpc",
        "starlette",
        "uvicorn",
        "sqlite3",
        "httpx",
        "typer",
        "opentelemetry",
    }


def test_a_dead_socket_sends_the_host_no_sigpipe(new_sidecar, run_script, tmp_path_factory):
    sidecar = new_sidecar(start=False)
    sidecar.grpc = f"unix:{tmp_path_factory.mktemp('s')}/s"
    source = f"""{PRELUDE}
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
plugin = runtrace.Plugin(concurrency=1)
work("before")
assert plugin.flush()
os.kill({sidecar.start().process.pid}, signal.SIGKILL)
work("after")
print(plugin.shutdown(1))
"""
    result = run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc})
    assert (result.returncode, result.stdout) == (0, "False\n")


def test_a_log_that_blocks_holds_up_no_run(stack, caplog, monkeypatch):
    logging, release = threading.Event(), threading.Event()
    monkeypatch.setattr(caplog.handler, "emit", lambda _: (logging.set(), release.wait(60)))
    stack.plugin.export(a_run(endedAt="9999-01-01T00:00:00Z"))
    assert logging.wait(20)
    with ThreadPoolExecutor(1) as host:
        try:
            host.submit(lambda: stack.plugin.run("a").end()).result(10)
        finally:
            release.set()


@pytest.mark.parametrize("service", ["'same'", "f's{number}'"])
@pytest.mark.parametrize("state", ["up", "away"])
def test_a_plugin_for_each_request_leaks_nothing(state, service, new_sidecar, run_script):
    sidecar = new_sidecar(start=state == "up")
    source = f"""{PRELUDE}
for number in range(150):
    runtrace.Plugin(service={service}).run("a").end()
deadline = time.monotonic() + 20
while threading.active_count() > 30 and time.monotonic() < deadline:
    time.sleep(0.02)
print(threading.active_count(), len(os.listdir("/dev/fd")))
"""
    result = run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc})
    threads, files = map(int, result.stdout.split())
    assert max(threads, files) <= (8 if service == "'same'" else 30)
    if state == "up":
        assert sidecar.metrics()("traces_received_total") == 150
    else:
        assert len(spooled_runs(spool_folder(sidecar.grpc))) == 150


def test_plugins_that_share_an_exporter_keep_their_own_counts_and_lives(stack, new_plugin):
    other = new_plugin(stack.sidecar.grpc, stack.service)
    still_open = stack.plugin.run("open")
    other.run("a").end()
    other.export({})
    assert not other.shutdown()
    still_open.end()
    assert outline(stack.spans()) == ["invoke_agent open", "invoke_agent a"]
    counts = [(each.stats().exported, each.stats().failed) for each in (stack.plugin, other)]
    assert counts == [(1, 0), (1, 1)]


def test_many_plugins_wait_for_one_deadline_at_exit(new_sidecar, run_script):
    """One after another, they would outlast the script's time limit."""
    source = f"""{PRELUDE}
plugins = [runtrace.Plugin(service=str(number), spool_dir=False) for number in range(40)]
for each in plugins:
    each.run("a").end()
"""
    result = run_script(source, {"RUNTRACE_ENDPOINT": new_sidecar(start=False).grpc}, timeout=40)
    assert result.stderr.count("1 dropped (shutdown)") == 40


def test_flush_waits_only_for_what_ended_before_it(stack, monkeypatch):
    export = Connection.export

    def while_another_run_ends(connection, request):
        stack.plugin.run("later").end()
        return export(connection, request)

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "export", while_another_run_ends)
        stack.plugin.run("mine").end()
        assert stack.plugin.flush(None)
    assert "invoke_agent mine" in outline(stack.spans())


def test_an_idle_plugin_sleeps_until_its_heartbeat(stack):
    stack.plugin.run("a").end()
    assert stack.plugin.flush()
    exporter = stack.plugin._hub._exporter
    until(lambda: exporter.open_runs.due_at == math.inf)
    assert exporter._next_call_at() - exporter.delivery.answered_at > HEARTBEAT_SECONDS - 1


@pytest.mark.parametrize("patched", ["before the import", "in a forked worker"])
def test_under_gevent(patched, stack, run_script):
    patch = "from gevent import joinall, monkey, spawn; monkey.patch_all()"
    source = f"""{patch * (patched == "before the import")}{PRELUDE}
if {patched == "in a forked worker"}:
    if os.fork():
        sys.exit(os.wait()[1])
    {patch}
def request():
    with plugin.run("a"):
        time.sleep(0.01)
joinall([spawn(request) for _ in range(20)])
print(plugin.flush(20), plugin.stats().exported, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    result = run_script(source, stack.env)
    assert (result.stdout, result.stderr) == ("True 20 set()\n", "")
