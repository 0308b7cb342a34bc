"""The Python plugin puts on disk only what the sidecar's policy keeps, and loses nothing by it."""

import pytest

from runtrace.export.transport import Connection
from runtrace.recorder import known_policy
from tests.support.hosts import PRELUDE, spool_files, spool_folder
from tests.support.otlp import named
from tests.support.runs import CANARY, a_run, a_span
from tests.support.waiting import until

OPEN = ["--allow-attribute", "x", "--content", "all"]


def record(plugin, name):
    """The marker goes into three places, once by the recorder and once by `export`."""
    with plugin.run(name) as run, run.tool(name, attempt=1) as tool:
        tool.set(x="replaced")
        tool.set(x=CANARY)
        tool.annotate("note", x=CANARY)
        tool.content("tool.output", CANARY)
    note = {"name": "note", "timestamp": "2027-01-02T09:00:00Z", "attributes": {"x": CANARY}}
    content = [{"kind": "tool.output", "value": CANARY}]
    span = a_span(name=f"{name}-built", attributes={"x": CANARY}, annotations=[note])
    plugin.export(a_run(spans=[span | {"content": content}]))


def markers(pieces):
    return b"".join(pieces).count(CANARY.encode())


def on_disk(sidecar):
    return markers(file.read_bytes() for file in spool_files(spool_folder(sidecar.grpc)))


def dropped(backend, name):
    spans = [named(backend.spans(), f"execute_tool {name}{end}").raw for end in ("", "-built")]
    return [
        (each.dropped_attributes_count, each.events[0].dropped_attributes_count) for each in spans
    ]


def test_until_it_is_known_only_metadata_is_spooled_and_the_rest_waits(
    new_sidecar, backend, new_plugin
):
    sidecar = new_sidecar(*OPEN, backend=backend, start=False)
    plugin = new_plugin(sidecar.grpc, content=True)
    record(plugin, "unknown")
    assert on_disk(sidecar) == 0
    sidecar.start()
    assert plugin.flush(20)
    sidecar.drained()
    assert markers(backend.accepted) == 6
    sidecar.kill()
    record(plugin, "known")
    assert on_disk(sidecar) == 6


def test_what_it_withholds_is_never_sent_and_counts_as_before(
    new_sidecar, backend, new_plugin, monkeypatch
):
    sidecar, requests, export = new_sidecar(backend=backend, start=False), [], Connection.export
    plugin = new_plugin(sidecar.grpc, content=True)
    record(plugin, "unknown")
    sidecar.start()
    assert plugin.flush(20)
    monkeypatch.setattr(
        Connection, "export", lambda *call: requests.append(call[1]) or export(*call)
    )
    record(plugin, "known")
    assert (on_disk(sidecar), plugin.flush(20)) == (0, True)
    assert requests
    assert markers(requests) == 0
    sidecar.drained()
    assert dropped(backend, "known") == dropped(backend, "unknown") == [(2, 1)] * 2


@pytest.mark.parametrize(("before", "after"), [([], OPEN), (OPEN, [])])
def test_a_sidecar_that_restarts_with_another_policy(
    before, after, new_sidecar, backend, new_plugin, monkeypatch
):
    monkeypatch.setattr(known_policy, "_CHECK_SECONDS", 0)
    sidecar = new_sidecar(*before, backend=backend)
    plugin = new_plugin(sidecar.grpc, content=True)
    plugin.run("a").end()
    assert plugin.flush(20)
    sidecar.terminate()
    sidecar.flags = after
    sidecar.start()
    record(plugin, "at once")
    assert plugin.flush(20)
    sidecar.drained()
    assert markers(backend.accepted) == (6 if after else 0)
    sidecar.kill()
    record(plugin, "later")
    assert on_disk(sidecar) == (6 if after else 0)


@pytest.mark.parametrize("state", ["up", "away"])
def test_large_attributes_neither_sink_a_run_nor_grow_the_host(state, new_sidecar, run_script):
    sidecar = new_sidecar(start=state == "up")
    source = f"""{PRELUDE}
before = peak_mib()
with plugin.run("session") as run:
    for turn in range(1500):
        with run.model("m") as call:
            call.usage(input_tokens=1)
            call.set(note=str(turn) + "x" * 120_000)
        run.set(**{{f"history{{turn}}": str(turn) + "x" * 120_000}})
print(peak_mib() - before, plugin.stats().dropped + plugin.stats().failed, flush=True)
plugin.shutdown({20 * (state == "up")})
"""
    growth, lost = run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc}).stdout.split()
    assert (float(growth) < 40, lost) == (True, "0"), "the attributes take 340 MiB"
    if state == "away":
        sidecar.start()
    until(lambda: sidecar.metrics()("runs_total") == 1)
    assert sidecar.metrics()("tokens_total") == 1500
