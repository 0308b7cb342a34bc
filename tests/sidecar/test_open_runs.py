"""Parts of runs, in their JSON form: what shows while a run is open, and when its host is lost."""

import json
import random
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.otlp import named, outline
from tests.support.runs import CANARY, a_run, a_span
from tests.support.sidecar import RUNTRACE, clean_env, runtrace
from tests.support.waiting import until

USD = {"currency": "USD"}


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()


def call(own_id, tokens, **fields):
    model = {"model": "m"}
    return a_span(id=own_id, kind="model", model=model, usage={"inputTokens": tokens}, **fields)


def part(run, number, spans, status="running", **marks):
    return run | {
        "status": status,
        "spans": spans,
        "part": {"number": number, "instance": "i"} | marks,
    }


def totals(metrics):
    names = ("traces_received", "runs", "model_calls", "tool_calls", "tokens", "cost")
    return [metrics(f"{name}_total") for name in names]


def test_a_stuck_run_shows_with_its_age_its_span_and_what_it_has_used(sidecar, backend):
    run = a_run(agentName="hangs", startedAt=ago(600))
    step = a_span(id="s", kind="step", name="look", status="running", startedAt=ago(500))
    stuck = a_span(parentId="s", name="third", status="running", startedAt=ago(300))
    stuck["attributes"] = {"query": CANARY}
    sidecar.send([a_run(), part(run, 1, [call("1", 100, parentId="s"), step, stuck])])

    [row] = sidecar.get("/v1/runs", status="running")["runs"]
    assert (row["name"], row["endedAt"], row["delivery"]) == ("hangs", None, None)
    assert row["currentSpan"]["name"] == "execute_tool third"
    assert row["ageMs"] == pytest.approx(600_000, abs=60_000)
    first = sidecar.get("/v1/runs", limit=1)
    rest = sidecar.get("/v1/runs", cursor=first["next"])
    assert [each["status"] for each in first["runs"] + rest["runs"]] == ["running", "completed"]

    metrics = sidecar.drained()
    assert totals(metrics) == [1, 1, 1, 0, 100, 0]
    assert metrics("open_runs", name="hangs") == 1
    assert metrics("open_span_age_seconds", name="hangs") == pytest.approx(300, abs=60)
    assert sorted(span.name for span in backend.spans()) == ["chat m", "invoke_agent support"]
    assert CANARY.encode() not in sidecar.everything_written()

    listed = runtrace("inspect", "--status", "running", "--to", sidecar.url).stdout
    assert "running (in execute_tool third)" in listed
    tree = runtrace("inspect", row["traceId"], "--to", sidecar.url).stdout.splitlines()
    assert [line.count("running") for line in tree[1:]] == [1, 1, 0, 1]


@pytest.mark.parametrize("seed", range(4))
def test_parts_give_one_tree_and_one_count_in_any_order(seed, new_sidecar, backend):
    run = a_run(usage={"inputTokens": 1000}, cost={"amount": 10} | USD)
    step = a_span(id="s", kind="step", name="s")
    running = step | {"status": "running"}
    earlier = {"earlierUsage": {"inputTokens": 300}, "earlierCosts": [{"amount": 1} | USD]}
    late = call("x", 5, parentId="1", addendum=True, endedAt="2027-01-02T09:05:00Z")
    parts = [
        part(run, 1, [running, call("1", 100, parentId="s", cost={"amount": 1} | USD)]),
        part(run, 2, [running, call("2", 200, parentId="s")]),
        part(run, 3, [step], "completed", **earlier),
        part(run, 2**62, [late], "completed", late=True),
    ] * 2
    random.Random(seed).shuffle(parts)
    sidecar = new_sidecar(backend=backend)
    for request in [parts] if seed % 2 else parts:
        assert not sidecar.send(request)["rejected"]

    metrics = sidecar.drained()
    assert totals(metrics) == [1, 1, 2, 0, 1005, 10]
    assert (metrics("spans_exported_total"), metrics("traces_duplicate_total")) == (5, 1)
    assert sorted(outline(backend.spans())) == [
        "      late: m",
        "    chat m",
        "    chat m",
        "  step s",
        "invoke_agent support",
    ]
    assert [row["status"] for row in sidecar.get("/v1/runs")["runs"]] == ["completed"]
    shown = sidecar.get(f"/v1/runs/{run['runId']}")["totals"]
    assert (shown["inputTokens"], shown["cost"]) == (1005, {"USD": 10})


def test_a_lost_host_fails_its_runs_for_good_and_may_still_add_to_them(new_sidecar, backend):
    sidecar = new_sidecar("--host-timeout", "3600", backend=backend)
    run, streaming = a_run(), call("2", 40, status="running")
    first = part(run, 1, [call("1", 100), streaming])
    sidecar.send([first, part(a_run(agentName="durable"), 1, [call("1", 9)], notice=True)])
    assert len(sidecar.get("/v1/runs", status="running")["runs"]) == 2
    sidecar.drained()
    sidecar.kill()
    sidecar.flags = ["--host-timeout", "1"]
    sidecar.start()
    until(lambda: sidecar.metrics()("runs_lost_with_host_total"))
    metrics = sidecar.drained()
    assert totals(metrics) == [1, 1, 2, 0, 140, 0]
    assert metrics("last_host_loss_timestamp_seconds") > 0
    lost = ["invoke_agent support [failed host_lost]", "  chat m", "  chat m [failed host_lost]"]
    assert sorted(outline(backend.spans())) == sorted(lost)

    # It comes back, and is lost again in a new tool, and then comes back for good.
    tool = a_span(id="3", status="running")
    sidecar.send([first, part(run, 2, [call("2", 70), tool])])
    until(lambda: sidecar.metrics()("tool_calls_total", status="failed"))
    ending = part(run, 3, [a_span(id="3")], "completed")
    answers = [sidecar.send(ending) for _ in range(2)]
    assert [(each["accepted"], each["rejected"]) for each in answers] == [(1, []), (0, [])]
    metrics = sidecar.drained()
    assert totals(metrics) == [1, 1, 2, 1, 170, 0]
    assert (metrics("runs_lost_with_host_total"), metrics.losses()) == (1, {})
    assert len(outline(backend.spans())) == 7
    assert named(backend.spans(), "late: support").status == "completed"
    assert [row["code"] for row in sidecar.get("/v1/runs")["runs"]] == ["host_lost"]
    assert sidecar.get(f"/v1/runs/{run['runId']}")["totals"]["inputTokens"] == 170


def test_only_a_host_that_reports_work_keeps_its_runs_open(new_sidecar):
    sidecar, busy, idle = new_sidecar("--host-timeout", "3"), a_run(), a_run()
    sidecar.send([part(busy, 1, [], instance="busy"), part(idle, 1, [], instance="idle")])

    def lost_while_both_report():
        for report in ({"instance": "busy", "openRuns": 1}, {"instance": "idle"}):
            sidecar.send([], headers={"runtrace-report": json.dumps(report)})
        return sidecar.get("/v1/runs", status="failed")["runs"]

    assert [row["runId"] for row in until(lost_while_both_report)] == [idle["runId"]]


def test_a_notice_gives_way_to_the_whole_run(stack):
    run = a_run()

    def states():
        rows = stack.sidecar.get("/v1/runs", id=run["runId"])["runs"]
        return [(row["status"], row["ageMs"] is not None) for row in rows]

    for number, status in enumerate(("running", "paused"), 1):
        stack.sidecar.send(part(run, number, [], status, notice=True), service=stack.service)
        assert states() == [(status, True)]
    stack.sidecar.send([run, part(run, 3, [], notice=True)], service=stack.service)
    stack.sidecar.send(part(run, 4, [], notice=True), service=stack.service)
    assert states() == [("completed", False)]
    assert len(stack.spans()) == 1


@pytest.mark.parametrize("way", ["link", "key"])
def test_a_paused_run_has_an_age_until_it_is_resumed(way, stack):
    paused = a_run(status="paused", startedAt=ago(700), endedAt=ago(600))
    resumed = a_run(startedAt=ago(2), endedAt=ago(1))
    if way == "key":
        paused["attributes"] = resumed["attributes"] = {"pauseKey": stack.service}
    else:
        resumed["links"] = [{"relation": "resumes", "runId": paused["runId"]}]

    def age():
        [row] = stack.sidecar.get("/v1/runs", status="paused", service=stack.service)["runs"]
        return row["ageMs"]

    stack.sidecar.send(paused, service=stack.service)
    assert age() == pytest.approx(600_000, abs=60_000)
    listed = runtrace("inspect", "--service", stack.service, env=stack.env).stdout
    assert "paused (waiting for 10." in listed
    stack.sidecar.send(resumed, service=stack.service)
    assert age() is None


def test_running_needs_a_part_and_a_part_needs_its_own_run(stack):
    run = a_run()
    other = part(run | {"startedAt": ago(5)}, 1, [a_span()])
    odd = [a_run(status="running"), a_run(spans=[a_span(status="running")]), run, other]
    rejected = stack.sidecar.send(odd)["rejected"]
    assert [each["issues"][0]["path"] for each in rejected] == [
        "status",
        "spans[0].status",
        "runId",
    ]


def test_follow_draws_a_run_until_it_ends(stack):
    run = a_run()
    command = [*RUNTRACE, "inspect", run["runId"], "--follow", "--json"]
    with subprocess.Popen(command, env=clean_env(**stack.env), stdout=subprocess.PIPE) as follow:
        for number, status in enumerate(("running", "running", "completed"), 1):
            stack.sidecar.send(part(run, number, [a_span()], status))
            tree = json.loads(follow.stdout.readline())
            assert (tree["run"]["status"], len(tree["spans"])) == (status, number + 1)
        assert follow.wait(20) == 0
