"""One table of scenarios on each real framework, through a real sidecar.

Each runs with a scripted model, and with each real client against the mock model server.
"""

import asyncio
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider

from runtrace.plugin import Span
from tests.adapters.rigs import DELEGATION, new_rig, total
from tests.adapters.rigs.clients import CLIENTS
from tests.adapters.rigs.script import ANSWER, prompt
from tests.adapters.rigs.truth import assert_true_totals
from tests.support.otlp import named, outline
from tests.support.runs import CANARY, ROOT
from tests.support.waiting import until

RUNTIMES = ["langgraph", "openai_agents", "pydantic_ai", "strands"]


@pytest.fixture(params=RUNTIMES + CLIENTS)
def setup(request):
    return request.param


@pytest.fixture
def runtime(setup):
    return setup.partition("+")[0]


only_scripted = pytest.mark.parametrize("setup", RUNTIMES)


@pytest.fixture
def rig(setup, stack, server):
    """Every scenario also checks that the marker went nowhere, that nothing stays behind, and
    that the spans' tokens are those that the server served."""
    rig = new_rig(setup, server)
    sent, put = [], stack.plugin._hub.put
    stack.plugin._hub.put = lambda encoded: (sent.append(encoded.message), put(encoded))
    rig.handle = rig.attach(stack.plugin)
    rig.served_is_truth = "+" in setup
    yield rig
    until(lambda: stack.plugin.stats().open_runs == 0, timeout=5)
    until(lambda: len(rig.handle.tracker) == 0, timeout=5)
    rig.handle.detach()
    if rig.served_is_truth:
        assert_true_totals(stack.spans(), server.served, setup)
    assert CANARY.encode() not in b"".join(sent + stack.backend.accepted)


def one_tree(stack):
    spans = stack.spans()
    assert len({span.trace for span in spans}) == 1
    return spans


def call(rig, mode, text):
    return rig.run(text) if mode == "run" else asyncio.run(getattr(rig, mode)(text))


@pytest.mark.parametrize("mode", ["run", "arun", "stream"])
def test_coordinator_sub_agent_and_tool(rig, setup, stack, server, mode):
    assert call(rig, mode, prompt("ask_expert")) == ANSWER
    spans = one_tree(stack)
    assert outline(spans) == DELEGATION
    assert named(spans, "execute_tool lookup").attributes["gen_ai.tool.call.id"] == "call_lookup_0"
    assert (total(spans, "input_tokens"), total(spans, "cache_read.input_tokens")) == (400, 160)
    assert total(spans, "output_tokens") == 80
    if setup in RUNTIMES[:3]:  # Strands has no such count, and a client's is compared at the end.
        assert total(spans, "reasoning.output_tokens") == 20
    assert stack.sidecar.metrics()("tokens_total", service=stack.service, type="input") == 400

    untraced = new_rig(setup, server)
    rig.handle.detach()
    assert call(untraced, mode, prompt("ask_expert")) == ANSWER
    assert untraced.world.requests == rig.world.requests
    assert len(stack.spans()) == len(DELEGATION)
    asked = [(each.asked, each.plan, each.request.get("stream")) for each in server.served]
    assert asked[:4] == asked[4:]
    del server.served[4:]


@only_scripted
def test_cache_writes_and_a_stream_with_no_usage(rig, runtime, stack):
    call(rig, "stream", prompt(cache_writes=30))
    call(rig, "stream", prompt(usage=False))
    reported, silent = (span.attributes for span in stack.spans() if span.name == "chat m")
    keys = ("input_tokens", "cache_read.input_tokens", "cache_creation.input_tokens")
    assert [reported[f"gen_ai.usage.{key}"] for key in keys] == [100, 40, 30]
    assert not any("usage" in key for key in silent)
    assert stack.sidecar.metrics()("model_calls_without_usage_total", service=stack.service) == 1
    shows_first_chunk = runtime in ("langgraph", "strands")
    assert ("gen_ai.response.time_to_first_chunk" in reported) == shows_first_chunk


def test_handoff(rig, stack):
    rig.hand_off()
    spans = one_tree(stack)
    assert [line for line in outline(spans) if "[" in line or line[0] != " "] == outline(spans)[:1]
    assert {span.status for span in spans} == {"completed"}
    assert {"invoke_agent coordinator", "invoke_agent expert"} <= {span.name for span in spans}


def paused_and_resumed(stack):
    spans = stack.spans()
    assert not any(span.is_error for span in spans)
    paused, resumed = (span for span in spans if span.run_id)
    assert (paused.status, resumed.status) == ("paused", "completed")
    assert {run.attributes["gen_ai.conversation.id"] for run in (paused, resumed)} == {
        "conversation"
    }
    assert total(spans, "input_tokens") == 200
    assert paused.attributes["runtrace.pause.key"] == resumed.attributes["runtrace.pause.key"]
    tools = [span.status for span in spans if span.name == "execute_tool guarded"]
    assert tools in (["paused", "completed"], ["completed"])  # Pydantic AI pauses before the call.
    return paused, resumed


def test_approval_then_resume(rig, stack):
    assert rig.resume(rig.pause(prompt("guarded"))) == ANSWER
    paused, resumed = paused_and_resumed(stack)
    assert (resumed.trace, resumed.parent) == (paused.trace, paused.id)
    assert resumed.links == [(paused.trace, paused.id)]


@pytest.mark.parametrize("setup", ["openai_agents", "pydantic_ai"])
@pytest.mark.parametrize(("answer", "decision"), [("resume", "approved"), ("reject", "rejected")])
def test_an_approval_has_its_tool_and_its_decision(rig, stack, answer, decision):
    getattr(rig, answer)(rig.pause(prompt("guarded")))
    call = {"gen_ai.tool.name": "guarded", "gen_ai.tool.call.id": "call_guarded_0"}
    assert [span.events for span in stack.spans() if span.run_id][1] == [
        ("approval.resolved", call | {"runtrace.approval.decision": decision})
    ]
    assert ("approval.requested", call) in stack.spans()[0].events


@only_scripted
def test_a_resumed_run_stays_in_its_requests_trace(rig, stack):
    saved = rig.pause(prompt("guarded"))
    with TracerProvider().get_tracer("web").start_as_current_span("resume") as request:
        rig.resume(saved)
    paused, resumed = paused_and_resumed(stack)
    context = request.get_span_context()
    assert (resumed.trace, resumed.parent) == (
        f"{context.trace_id:032x}",
        f"{context.span_id:016x}",
    )
    assert resumed.links == [(paused.trace, paused.id)]


@only_scripted
@pytest.mark.parametrize("in_request", [False, True])
def test_approval_then_resume_in_a_new_process(
    rig, runtime, stack, run_script, tmp_path, in_request
):
    tracer = TracerProvider().get_tracer("web")
    with tracer.start_as_current_span("request") if in_request else nullcontext():
        (tmp_path / "saved").write_bytes(rig.pause(prompt("guarded", id=stack.service)))
    assert stack.plugin.flush()
    source = f"""if True:
        import pathlib, runtrace
        from tests.adapters.rigs.{runtime} import Rig
        (rig := Rig()).attach(runtrace.Plugin())
        print(rig.resume(pathlib.Path({str(tmp_path / "saved")!r}).read_bytes()))
    """
    result = run_script(source, stack.env | {"PYTHONPATH": str(ROOT)})
    assert result.stdout == f"{ANSWER}\n", result.stderr
    paused, resumed = paused_and_resumed(stack)
    state_carries_ids = runtime == "pydantic_ai" or (runtime == "openai_agents" and not in_request)
    if state_carries_ids:
        assert resumed.trace == paused.trace
    else:
        assert [trace for trace, _ in paused.links] == [resumed.trace]


def test_a_tool_raises(rig, runtime, stack):
    with suppress(Exception):
        rig.run(prompt("lookup", "broken"))
    failed = {span.name: span.code for span in one_tree(stack) if span.is_error}
    run_code = {"openai_agents": "UserError", "strands": None}.get(runtime, "KeyError")
    run = {"invoke_agent coordinator": run_code} if run_code else {}  # Strands tells the model.
    assert failed == {"execute_tool broken": "KeyError"} | run


@pytest.mark.parametrize("mode", ["run", "stream"])
def test_a_model_fails(rig, runtime, stack, mode):
    with pytest.raises(Exception, match=CANARY):
        call(rig, mode, prompt(model_fails=True))
    code = stack.spans()[0].code
    assert re.fullmatch(r"ModelDown|\w*(Server|API|HTTP)Error", code)
    assert outline(stack.spans()) == [
        f"invoke_agent coordinator [failed {code}]",
        f"  chat m [failed {code}]",
    ]


def test_a_tool_is_retried(rig, runtime, stack):
    rig.retry()
    spans = one_tree(stack)
    code = {"openai_agents": None, "pydantic_ai": "ToolRetryError"}.get(runtime, "TimeoutError")
    attempts = [(span.status, span.code) for span in spans if span.name == "execute_tool flaky"]
    assert attempts == [("failed", code), ("completed", None)]
    assert sum(span.is_error for span in spans) == 1


def test_success_inside_an_except_block_is_no_failure(rig, stack):
    async def fall_back():
        try:
            raise ValueError(CANARY)
        except ValueError:
            await rig.arun(prompt("lookup"))

    asyncio.run(fall_back())
    assert {span.status for span in one_tree(stack)} == {"completed"}


@pytest.mark.parametrize("mode", ["arun", "stream"])
def test_cancelled(rig, stack, mode):
    async def cancel():
        task = asyncio.create_task(getattr(rig, mode)(prompt("hang")))
        while not (rig.world.hanging or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert outline(one_tree(stack)) == [
        "invoke_agent coordinator [cancelled]",
        "  chat m",
        "  execute_tool hang [cancelled]",
    ]


def test_an_abandoned_stream(rig, stack):
    rig.served_is_truth = False  # The usage comes last, and may never be read.
    asyncio.run(rig.abandon(prompt("hang")))
    gc.collect()
    spans = one_tree(stack)
    assert named(spans, "invoke_agent coordinator").status == "cancelled"
    assert not any(span.is_error for span in spans)


# Strands gives no sign of a compaction.
@pytest.mark.parametrize(
    "setup", [*RUNTIMES[:2], pytest.param("pydantic_ai", marks=pytest.mark.newest)]
)
def test_compaction(rig, runtime, stack):
    rig.compact()
    spans = one_tree(stack)
    sizes = {} if runtime == "openai_agents" else {"runtrace.compaction.removed_messages": 6}
    assert [event for span in spans for event in span.events] == [("context.compacted", sizes)]
    [summary] = [
        span for span in spans if span.attributes.get("runtrace.model.purpose") == "compaction"
    ]
    assert (total([summary], "input_tokens"), total(spans, "input_tokens")) == (100, 200)
    assert stack.sidecar.metrics()("compactions_total", service=stack.service) == 1


@only_scripted
@pytest.mark.parametrize("on", ["tasks", "threads"])
def test_200_concurrent_runs(rig, stack, on):
    def labelled(number):
        return stack.plugin.session(f"{number}", user=f"{number}", tags={"n": number})

    async def in_task(number):
        with labelled(number):
            await rig.arun(prompt("ask_expert", id=f":{number}"))

    def in_thread(number):
        with labelled(number):
            rig.run(prompt("ask_expert", id=f":{number}"))

    async def gather():
        await asyncio.gather(*map(in_task, range(200)))

    if on == "tasks":
        asyncio.run(gather())
    else:
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(in_thread, range(200)))
    trees = {}
    for span in stack.spans():
        trees.setdefault(span.trace, []).append(span)
    assert len(trees) == 200
    for tree in trees.values():
        assert outline(tree) == DELEGATION
        number = (
            named(tree, "execute_tool ask_expert").attributes["gen_ai.tool.call.id"].split(":")[1]
        )
        keys = ("gen_ai.conversation.id", "user.id", "runtrace.tag.n")
        assert {span.attributes.get(key, number) for span in tree for key in keys} == {number}
        assert all(key in span.attributes for span in tree if span.run_id for key in keys)


def test_inside_a_web_request(rig, stack):
    with TracerProvider().get_tracer("web").start_as_current_span("request") as request:
        rig.run(prompt("ask_expert"))
    spans, context = one_tree(stack), request.get_span_context()
    root = named(spans, "invoke_agent coordinator")
    assert (root.trace, root.parent) == (f"{context.trace_id:032x}", f"{context.span_id:016x}")
    assert not any(span.links for span in spans)


def test_own_runs_nest_around_and_inside(rig, stack):
    rig.world.inside_tool = lambda: stack.plugin.run("mine").end()
    with stack.plugin.run("outer", kind="workflow"):
        rig.run(prompt("lookup"))
    assert outline(one_tree(stack)) == [
        "invoke_workflow outer",
        "  invoke_agent coordinator",
        "    chat m",
        "    execute_tool lookup",
        "      invoke_agent mine",
        "    chat m",
    ]


def test_attaching_twice_doubles_nothing(rig, stack):
    rig.attach(stack.plugin)
    rig.run(prompt("ask_expert"))
    assert outline(stack.spans()) == DELEGATION


@only_scripted
def test_an_adapters_own_fault_is_counted_and_kept_from_the_host(
    runtime, stack, new_plugin, monkeypatch
):
    rig, plugin = new_rig(runtime), new_plugin(stack.sidecar.grpc, stack.service, errors=1)
    handle = rig.attach(plugin)
    monkeypatch.setattr(Span, "tool", None)
    assert rig.run(prompt("lookup")) == ANSWER
    handle.detach()
    assert plugin.flush()
    assert stack.sidecar.metrics()("plugin_errors_total", service=stack.service) == 1
    assert stack.sidecar.metrics()("runs_total", service=stack.service, status="completed") == 1
