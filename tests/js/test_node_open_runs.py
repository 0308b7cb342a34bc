"""Fevex's open runs go as notices, and nom's as parts."""

from tests.support.otlp import outline
from tests.support.runs import CANARY, RECORDINGS, read_lines, recorded
from tests.support.waiting import until

FEVEX = """
const exporter = createSidecarExporter({ service: input.service });
exporter.watch({ getRun: async (runId) => input.records[runId] });
for (const { events = [], runs = [] } of input.steps) {
  events.forEach(exporter.onEvent);
  runs.forEach(exporter.export);
  say(counts(exporter));
  await told();
}
"""
NOM = """
let emit;
const nom = attachNom({ subscribeEvents: (listener) => ((emit = listener), () => {}) });
for (const events of input) {
  for (const event of events) emit({ ...event, timestamp: Date.now() });
  await nom.flush();
  say(counts(nom));
  await told();
}
"""
SUCCESS = read_lines(RECORDINGS / "nom" / "01-success.jsonl")


def fevex_events(name, before=None):
    events = read_lines(RECORDINGS / "fevex-events" / f"{name}.jsonl")
    types = [event["type"] for event in events]
    return events[: types.index(before)] if before else events


def open_runs(sidecar, **filters):
    rows = sidecar.get("/v1/runs", **filters)["runs"]
    return {
        row["name"]: (row["status"], (row["currentSpan"] or {}).get("name"))
        for row in rows
        if row["status"] in ("running", "paused")
    }


def test_fevex_runs_show_while_open_and_count_only_by_their_traces(
    root, start_node, sidecar, backend
):
    [tools], team = recorded("agent-tools"), fevex_events("team-handoff", "model.completed")
    hanging = fevex_events("agent-tools", "tool.completed")
    paused = fevex_events("workflow-still-paused")
    records = {
        tools["runId"]: {"agentName": "support", "sessionId": "s", "output": CANARY},
        paused[0]["runId"]: {"workflowName": "onboard", "pause": {"input": CANARY}},
        team[0]["runId"]: {"teamName": "desk"},
    }
    rest = fevex_events("agent-tools")[len(hanging) :]
    steps = [
        {"events": hanging + paused + team},
        {"events": rest[:2]},
        {"events": rest[2:], "runs": [tools]},
    ]
    host = start_node(FEVEX, sidecar.url, {"records": records, "steps": steps})
    host.hear()
    shown = {
        "support": ("running", "execute_tool lookup_order"),
        "onboard": ("paused", "step signature"),
        "researcher": ("running", "chat"),
    }
    until(lambda: open_runs(sidecar).keys() == {*shown, "desk"})
    assert shown.items() < open_runs(sidecar).items()
    tree = sidecar.get(f"/v1/runs/{team[0]['runId']}")["spans"]
    assert {"step facts", "invoke_agent researcher"} < {span["name"] for span in tree}
    assert not list(root.glob("*/*.jsonl"))
    host.tell()
    assert host.hear() == [0, 0, 0, 0]
    until(lambda: open_runs(sidecar)["support"][1].startswith("chat"), timeout=10)
    assert (sidecar.metrics()("spans_received_total"), backend.accepted) == (0, [])
    host.tell()
    host.hear()
    until(lambda: "support" not in open_runs(sidecar))
    metrics = sidecar.drained()
    assert (metrics("runs_total"), metrics.losses()) == (1, {})
    assert len(backend.spans()) == 1 + len(tools["spans"])
    assert CANARY.encode() not in sidecar.everything_written()


def test_a_fevex_run_whose_trace_never_comes_stops_showing(start_node, new_sidecar):
    sidecar = new_sidecar("--host-timeout", "2")
    events, stays = fevex_events("agent-plain"), fevex_events("agent-tools")[0]
    records = {events[0]["runId"]: {"agentName": "lost"}, stays["runId"]: {"agentName": "stays"}}
    steps = [{"events": [events[0], stays]}, {"events": events[1:]}]
    busy = "setInterval(() => (exporter.export(aRun()), exporter.flush()), 200).unref();"
    source = FEVEX.replace("for (const {", busy + "for (const {")
    host = start_node(source, sidecar.url, {"records": records, "steps": steps})
    until(lambda: open_runs(sidecar, status="running").keys() == {"lost", "stays"})
    host.tell()
    until(lambda: open_runs(sidecar, status="running").keys() == {"stays"})
    assert sidecar.metrics()("runs_lost_with_host_total") == 0


def test_a_slow_nom_request_goes_in_parts_and_each_stage_once(start_node, sidecar, backend):
    host = start_node(NOM, sidecar.url, [SUCCESS[:3], SUCCESS[3:4], SUCCESS[4:]])
    for stage, ended in (("execute", 2), ("validate output", 3)):
        assert host.hear() == [0, 0, 0, 0]
        assert len(backend.spans(ended)) == ended
        [(status, current)] = open_runs(sidecar).values()
        assert (status, current) == ("running", stage)
        host.tell()
    assert host.hear() == [1, 0, 0, 0]
    assert (sidecar.drained()("runs_total"), open_runs(sidecar)) == (1, {})
    stages = ["validate input", "authorize", "execute", "validate output", "map"]
    assert sorted(outline(backend.spans())) == sorted(
        ["request shipments-table", *(f"  {name}" for name in stages)]
    )


def test_a_nom_request_is_lost_with_its_host(start_node, new_sidecar, backend):
    sidecar = new_sidecar("--host-timeout", "1", backend=backend)
    host = start_node(NOM, sidecar.url, [SUCCESS[:3]])
    backend.spans(2)
    host.kill()
    assert sorted(outline(backend.spans(4))) == [
        "  authorize",
        "  execute [failed host_lost]",
        "  validate input",
        "request shipments-table [failed host_lost]",
    ]


def test_a_full_queue_loses_a_part_as_spans_and_lets_the_ending_through(start_node, new_sidecar):
    sidecar = new_sidecar(start=False)
    source = """
        const { setTimeout } = globalThis;
        globalThis.setTimeout = (action, ms) => setTimeout(action, ms === 2000 ? 1 : ms);
        let emit;
        const controller = { subscribeEvents: (listener) => ((emit = listener), () => {}) };
        const nom = attachNom(controller, { maxQueued: 1 });
        for (const events of input) {
          events.forEach(emit);
          await sleep(20);
        }
        say(counts(nom));
        process.exit();
    """
    host = start_node(source, sidecar.url, [SUCCESS[:2], SUCCESS[2:4], SUCCESS[4:]])
    assert host.hear() == [0, 0, 0, 1]
    host.end()
    sidecar.start()
    until(lambda: (m := sidecar.metrics())("runs_total") and m("spans_dropped_total"))
    metrics = sidecar.metrics()
    assert (metrics("spans_received_total"), metrics("spans_dropped_total")) == (4, 2)
    assert metrics.losses() == {}
