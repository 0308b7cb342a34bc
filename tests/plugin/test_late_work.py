"""What is said of a span or a run after it has gone counts once, and is never lost."""

import pytest

from tests.support.otlp import named, outline
from tests.support.runs import CANARY, a_run


def totals(stack):
    """Runs, model calls, tokens and cost."""
    stack.spans()
    metrics = stack.sidecar.metrics()
    names = ("runs", "model_calls", "tokens", "cost")
    return [metrics(f"{name}_total", service=stack.service) for name in names]


def test_work_that_outlives_its_run(stack):
    with stack.plugin.run("a") as run:
        call = run.model("m")
        call.usage(input_tokens=100)
    for tokens in range(1, 21):
        call.usage(input_tokens=100, output_tokens=tokens)
    call.end()
    with run.tool("late"):
        run.compacted(removed_messages=3)
    spans = stack.spans()
    assert outline(spans) == [
        "invoke_agent a",
        "  chat m [cancelled outlived_run]",
        "    late: m",
        "  execute_tool late",
        "  late: a",
    ]
    assert named(spans, "late: m").attributes["gen_ai.usage.output_tokens"] == 20
    assert totals(stack) == [1, 1, 120, 0]
    assert stack.sidecar.metrics()("compactions_total", service=stack.service) == 1
    assert stack.plugin.stats().exported == 1


@pytest.mark.parametrize("call_status", ["completed", "failed", "cancelled", None])
@pytest.mark.parametrize("run_status", ["completed", "failed", "paused"])
def test_a_call_that_outlives_its_run_counts_once(stack, run_status, call_status):
    run = stack.plugin.run("a")
    call = run.model("m")
    call.usage(input_tokens=5)
    run.end(run_status)
    call.usage(input_tokens=5, output_tokens=2)
    if call_status:
        call.end(call_status)
    assert totals(stack) == [1, 1, 7, 0]
    assert named(stack.spans(), "late: m").status == (call_status or "completed")


def test_all_that_is_said_late_arrives(new_sidecar, backend, new_plugin):
    sidecar = new_sidecar("--content", "all", "--allow-attribute", "x", backend=backend)
    plugin = new_plugin(sidecar.grpc, content=True)
    with plugin.run("a") as run, run.model("m") as call:
        call.usage(input_tokens=10)
        call.cost(1)
    for tokens in (17, 17, 12, 18):
        call.usage(input_tokens=tokens)
    call.cost(3)
    call.set(x="late")
    call.annotate("checked")
    call.content("model.output", "answer")
    assert plugin.flush(20)
    metrics, spans = sidecar.drained(), backend.spans()
    assert [metrics(f"{name}_total") for name in ("model_calls", "tokens", "cost")] == [1, 18, 3]
    addenda = [span for span in spans if span.parent == named(spans, "chat m").id]
    assert len(addenda) == len(spans) - 2 == 6
    said = [value for span in addenda for value in span.attributes.values()]
    assert {"late", "answer"} <= set(said)
    assert [name for span in addenda for name, _ in span.events] == ["checked"]


@pytest.mark.parametrize(("kind", "counted"), [("agent", [1, 1, 150, 5]), ("team", [1, 1, 100, 1])])
def test_a_late_roll_up_counts_beyond_its_calls_and_its_earlier_one(stack, kind, counted):
    with stack.plugin.run("a", kind=kind) as run, run.model("m") as call:
        call.usage(input_tokens=100)
        call.cost(1)
        run.usage(input_tokens=120)
    for tokens, cost in ((110, 1), (140, 2), (150, 5), (150, 5)):
        run.usage(input_tokens=tokens)
        run.cost(cost)
    assert totals(stack) == counted


def test_late_work_that_never_ends_is_sent_at_shutdown(stack, new_plugin):
    plugin = new_plugin(stack.sidecar.grpc, stack.service)
    (run := plugin.run("a")).end()
    run.step("stuck").tool("t").end()
    assert plugin.shutdown()
    assert outline(stack.spans()) == [
        "invoke_agent a",
        "  step stuck [cancelled abandoned]",
        "    execute_tool t",
    ]


def test_an_id_that_was_handed_out_is_exported(stack):
    child = a_run(agentName="child")
    with stack.plugin.run("a") as run, run.tool("t") as tool:
        header = tool.traceparent
        tool.set(childRunId=child["runId"])
    stack.plugin.export(child | {"parentRunId": run.run_id, "rootRunId": run.run_id})
    spans = stack.spans()
    assert header.split("-")[2] == named(spans, "execute_tool t").id
    assert outline(spans)[-1] == "      invoke_agent child"


def test_nothing_refers_to_the_id_of_a_span_that_went_under_its_childs(stack):
    with stack.plugin.run("a") as run, run.tool("t") as tool:
        tool.set(childRunId=a_run()["runId"])
    tool.cost(1)
    tool.span("late").end()
    stack.plugin.run("child", parent=tool.context()).end()
    spans = stack.spans()
    assert tool.traceparent.split("-")[2] == named(spans, "execute_tool t").id
    assert len(spans) == 5
    assert {span.parent for span in spans} <= {"", *(span.id for span in spans)}


@pytest.mark.parametrize("allowed", [False, True])
def test_text_that_is_not_like_a_code_is_content(allowed, new_sidecar, backend, new_plugin):
    sidecar = new_sidecar("--content", "all", backend=backend)
    plugin = new_plugin(sidecar.grpc, content=allowed and ["pause.reason", "error.message"])
    with plugin.run("a") as run:
        run.tool("coded").end("failed", "rate_limited")
        run.tool("ended").end("failed", f"No {CANARY}")
        with run.tool("failed") as tool:
            tool.fail(f"Not {CANARY}")
        run.pause(f"Refund {CANARY}?")
    assert plugin.flush(20)
    spans = backend.spans(4)
    assert [span.code for span in spans if span.is_error] == ["rate_limited", None, None]
    # Each error's text is also its span's status.
    assert b"".join(backend.accepted).count(CANARY.encode()) == 5 * allowed
    assert (CANARY.encode() in sidecar.everything_written()) == allowed
