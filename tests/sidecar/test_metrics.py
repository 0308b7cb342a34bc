import json

from runtrace.contract.refusals import LOSSES
from tests.support.runs import TIMES, a_run, a_span, bulky_runs, recorded
from tests.support.waiting import web


def report(sidecar, service="shop", **fields):
    headers = {"runtrace-report": json.dumps({"instance": "i"} | fields)}
    sidecar.send([], service=service, headers=headers)
    return sidecar.metrics()


def drops(count):
    return [{"outcome": "dropped", "stage": "plugin", "reason": "queue_full", "count": count}]


def test_loss_series_start_at_zero_and_embedded_mode_is_said(new_sidecar):
    sidecar = new_sidecar(env={"OTEL_SERVICE_NAME": "default"})
    assert "embedded mode" in sidecar.log
    for service, metrics in (("default", sidecar.metrics()), ("shop", report(sidecar))):
        series = metrics.series("last_loss_timestamp_seconds", service=service)
        assert [sample.value for sample in series] == [0] * len(LOSSES)
        assert metrics.series("traces_dropped_total", service=service, reason="queue_full")
    sidecar.send(a_run())
    metrics = sidecar.metrics()
    assert metrics("embedded_mode") == metrics("traces_exported_total") == 1
    assert metrics("runs_total", service="default") == 1
    for path in ("healthz", "readyz"):
        assert web.get(sidecar.metrics_url.replace("metrics", path)).text == "ok\n"
    assert web.get(sidecar.metrics_url.replace("metrics", "v1/runs")).status_code == 404


def test_reports_count_once_however_repeated_reordered_or_restarted(sidecar):
    for count in (3, 3, 7, 5):
        report(sidecar, losses=drops(count))
    sidecar.kill()
    assert sidecar.start().metrics()("last_loss_timestamp_seconds", outcome="dropped") > 0
    report(sidecar, losses=drops(8))
    metrics = report(sidecar, instance="another", losses=drops(2))
    assert metrics.losses() == {("dropped", "plugin", "queue_full"): 10}


def test_gauges_follow_the_instances_until_they_say_goodbye(sidecar):
    report(sidecar, instance="a", queued=2, openRuns=5, uptimeSeconds=700)
    metrics = report(sidecar, instance="tab", queued=1, uptimeSeconds=9000, ephemeral=True)
    names = ("instances", "queued_runs", "open_runs", "uptime_seconds")
    assert [metrics(f"plugin_{name}") for name in names] == [2, 3, 5, 700]
    metrics = report(sidecar, instance="a", closing=True)
    assert [metrics(f"plugin_{name}") for name in names] == [1, 1, 0, 0]


def test_only_an_agents_own_total_counts_beyond_its_calls(sidecar):
    usage = {"inputTokens": 100, "outputTokens": 20, "cacheReadTokens": 40, "reasoningTokens": 5}
    calls = [
        a_span(kind="model", usage=usage, cost={"amount": 1, "currency": "EUR"}),
        a_span(kind="model"),
    ]
    rolled_up = {
        "spans": calls,
        "usage": {"inputTokens": 177},
        "cost": {"amount": 3, "currency": "EUR"},
    }
    sidecar.send([a_run(agentName=kind, kind=kind, **rolled_up) for kind in ("agent", "workflow")])
    metrics = sidecar.metrics()
    for name, tokens, cost in (("agent", 177, 3), ("workflow", 100, 1)):
        assert metrics("tokens_total", name=name, type="input") == tokens
        assert metrics("tokens_total", name=name, type="output") == 20
        assert metrics("cached_tokens_total", name=name, type="read") == 40
        assert metrics("reasoning_tokens_total", name=name) == 5
        assert metrics("model_calls_without_usage_total", name=name) == 1
        assert metrics("cost_total", name=name, currency="EUR") == cost


def test_a_relayed_compaction_is_not_counted_again(sidecar):
    notes = [
        {"name": "context.compacted", "timestamp": TIMES["endedAt"], "attributes": sizes}
        for sizes in ({"removedMessages": 2}, {"removedMessages": 2, "workflowStepId": "s"})
    ]
    sidecar.send(a_run(annotations=notes))
    metrics = sidecar.metrics()
    assert metrics("compactions_total") == 1
    assert metrics("compaction_saved_tokens_total") == 0


def test_ten_thousand_names_leave_the_scrape_small_and_its_totals_right(new_sidecar):
    sidecar = new_sidecar()
    for service in range(100):
        names = [
            f'{service}-{number}"\n\\\x00' + "x" * 300 * (number == 7) for number in range(100)
        ]
        runs = [
            a_run(
                agentName=name,
                code=name,
                spans=[
                    a_span(name=name),
                    a_span(kind="model", model={"model": name}, usage={"inputTokens": 3}),
                ],
            )
            for name in names
        ]
        sidecar.send(runs, service=f"service-{service}")
    metrics = sidecar.metrics()
    for name in (
        "runs_total",
        "run_codes_total",
        "tool_calls_total",
        "model_duration_seconds_count",
    ):
        assert metrics(name) == 10_000
    assert metrics("tokens_total") == 30_000
    assert metrics("runs_total", name="__overflow__") > 9000
    assert len(metrics.samples) < 60_000
    assert max(len(value) for each in metrics.samples for value in each.labels.values()) == 128


def test_exemplars_name_the_trace(sidecar, backend):
    sidecar.send(a_run())
    scrape = web.get(
        sidecar.metrics_url, headers={"accept": "application/openmetrics-text; version=1.0.0"}
    )
    assert f'# {{trace_id="{backend.spans(1)[0].trace}"}} 1.5 ' in scrape.text


def test_a_run_costs_the_same_in_its_spans_the_metrics_and_the_views(stack):
    costs = {"model": 1, "tool": 2, "memory": 4}
    spans = [a_span(kind=kind, cost={"amount": n, "currency": "USD"}) for kind, n in costs.items()]
    stack.sidecar.send(run := a_run(spans=spans), service=stack.service)
    assert sum(span.attributes.get("runtrace.cost.amount", 0) for span in stack.spans()) == 7
    assert stack.sidecar.metrics()("cost_total", service=stack.service) == 7
    totals = stack.sidecar.get(f"/v1/runs/{run['runId']}")["totals"]
    assert (totals["cost"], totals["summary"]) == ({"USD": 7}, ["7 USD"])


def test_totals_survive_kills_and_outlive_their_spans(new_sidecar):
    def totals():
        moving = ("journal_", "plugin_")
        samples = sidecar.metrics().samples
        ours = [each for each in samples if each.name.startswith("runtrace_")]
        return {str(s[:2]): s.value for s in ours if not any(word in s.name for word in moving)}

    sidecar = new_sidecar("--max-disk", "8MiB")
    for each in recorded():
        sidecar.send(each)
    for _ in range(2):
        for _ in range(6):
            sidecar.send(bulky_runs(200, code="Boom"))
        before = totals()
        sidecar.kill()
        sidecar.start()
        assert totals() == before
    assert not sidecar.get("/v1/runs", id=recorded()[0]["runId"])["runs"]
    assert sidecar.metrics()("runs_total") == len(recorded()) + 2400
