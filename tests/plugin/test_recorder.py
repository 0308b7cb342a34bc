import asyncio
import contextvars
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from opentelemetry.sdk.trace import TracerProvider

from runtrace import Plugin
from runtrace.recorder.encode import Encoder
from tests.support.otlp import named, outline
from tests.support.runs import CANARY, a_run, a_span


def test_runs_nest_by_context_to_any_depth(stack):
    plugin = stack.plugin
    with plugin.run("refunds", kind="workflow") as flow, flow.step("research"):
        with plugin.run("researcher") as agent:
            with agent.model("gpt-5", provider="openai") as call:
                call.first_chunk()
                call.usage(input_tokens=1200, output_tokens=80, cache_read_tokens=0)
            with (
                agent.tool("ask", call_id="c1"),
                agent.span("rank"),
                plugin.run("expert") as expert,
            ):
                assert plugin.current() is expert
            agent.compacted(tokens_before=9000, tokens_after=2500, removed_messages=14)
        with plugin.run("writer"):
            pass
    assert plugin.current() is None

    spans = stack.spans()
    assert outline(spans) == [
        "invoke_workflow refunds",
        "  step research",
        "    invoke_agent researcher",
        "      chat gpt-5",
        "      execute_tool ask",
        "        rank",
        "          invoke_agent expert",
        "    invoke_agent writer",
    ]
    chat = named(spans, "chat gpt-5")
    assert call.traceparent == f"00-{flow.trace_id}-{chat.id}-01"
    assert chat.trace == flow.trace_id
    assert chat.attributes["gen_ai.response.time_to_first_chunk"] >= 0
    assert {key[13:]: n for key, n in chat.attributes.items() if "usage" in key} == {
        "input_tokens": 1200,
        "output_tokens": 80,
        "cache_read.input_tokens": 0,
    }
    [(_, sizes)] = named(spans, "invoke_agent researcher").events
    assert sorted(sizes.values()) == [14, 2500, 9000]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyError(CANARY), " [failed KeyError]"),
        (asyncio.CancelledError(), " [cancelled]"),
        (KeyboardInterrupt(), " [cancelled]"),
        (SystemExit(2), " [failed SystemExit]"),
        (SystemExit(0), ""),
    ],
)
def test_an_exception_sets_the_status_and_passes_through(stack, error, outcome):
    with pytest.raises(type(error)) as caught, stack.plugin.run("a") as run, run.tool("t"):
        raise error
    assert caught.value is error
    assert outline(stack.spans()) == [f"invoke_agent a{outcome}", f"  execute_tool t{outcome}"]


def test_concurrent_tasks_and_threads_keep_to_their_own_trees(stack):
    plugin = stack.plugin

    def child(name):
        with plugin.run(name) as run, run.tool(name):
            time.sleep(0)

    async def parent(name, pool):
        with plugin.session(name, user=name, tags={"n": name}), plugin.run(name):
            await asyncio.sleep(0)
            await asyncio.to_thread(child, name)
            await asyncio.wrap_future(pool.submit(contextvars.copy_context().run, child, name))

    async def main():
        with ThreadPoolExecutor(4) as pool:
            await asyncio.gather(*(parent(str(number), pool) for number in range(100)))
        assert await plugin.aflush(20)

    asyncio.run(main())
    spans = stack.spans()
    owners = {
        (
            s.trace,
            s.name.split()[1],
            s.attributes["gen_ai.conversation.id"],
            s.attributes["user.id"],
        )
        for s in spans
    }
    assert (len(spans), len(owners)) == (500, 100)
    assert all(s.attributes["runtrace.tag.n"] == s.name.split()[1] for s in spans if s.run_id)


def test_inner_labels_add_to_outer_ones(stack):
    plugin = stack.plugin
    with plugin.session("s", tags={"a": 1, "b": 1}), plugin.run("outer", user="u") as outer:
        with plugin.session(tags={"b": 2}), outer.tool("t"), plugin.run("inner", tags={"c": 3}):
            pass
    inner = named(stack.spans(), "invoke_agent inner").attributes
    assert [inner[f"runtrace.tag.{key}"] for key in "abc"] == ["1", "2", "3"]
    assert (inner["gen_ai.conversation.id"], inner["user.id"]) == ("s", "u")


def test_another_process_continues_the_tree(stack, run_script):
    child = """if True:
        import os, runtrace
        plugin = runtrace.Plugin()
        plugin.run("by-context", parent=os.environ["SAVED"]).end()
        with plugin.run("by-header", traceparent=os.environ["TRACEPARENT"]):
            plugin.run("deeper").end()
    """
    with stack.plugin.run("parent", session="s") as run, run.tool("spawn") as tool:
        env = {"SAVED": tool.context(), "TRACEPARENT": tool.traceparent}
        assert run_script(child, stack.env | env).stderr == ""
    spans = stack.spans()
    assert outline(spans) == [
        "invoke_agent parent",
        "  execute_tool spawn",
        "    invoke_agent by-context",
        "    invoke_agent by-header",
        "      invoke_agent deeper",
    ]
    assert named(spans, "invoke_agent by-context").attributes["gen_ai.conversation.id"] == "s"


def test_an_ambient_span_is_the_parent_unless_a_run_is_nearer(stack):
    plugin, tracer = stack.plugin, TracerProvider().get_tracer("web")
    with tracer.start_as_current_span("request") as request, plugin.run("root") as root:
        plugin.run("plain").end()
        with tracer.start_as_current_span("query") as query:
            plugin.run("linked").end()
        root.pause()
    with tracer.start_as_current_span("approval") as approval:
        plugin.run("resumed", resumes=root.context()).end()

    def place(span):
        context = span.get_span_context()
        return f"{context.trace_id:032x}", f"{context.span_id:016x}"

    spans = stack.spans()
    first, plain, linked, resumed = (
        named(spans, f"invoke_agent {name}") for name in ("root", "plain", "linked", "resumed")
    )
    assert (first.trace, first.parent, first.status) == (*place(request), "paused")
    assert {(span.trace, span.parent) for span in (plain, linked, resumed)} == {
        (first.trace, first.id)
    }
    assert (first.links, plain.links, linked.links) == ([], [], [place(query)])
    assert resumed.links == [(first.trace, first.id), place(approval)]


class Hostile:
    def __repr__(self, *_):
        raise RuntimeError(CANARY)

    __str__ = __bool__ = __eq__ = __iter__ = __len__ = __int__ = __float__ = __repr__
    __hash__ = None


def test_values_that_cannot_be_serialised_cost_nothing_else(new_sidecar, backend, new_plugin):
    sidecar = new_sidecar("--content", "all", "--allow-attribute", "x", backend=backend)
    plugin = new_plugin(sidecar.grpc, content=True, errors=1)
    cycle = {}
    cycle["a"] = cycle["b"] = cycle
    with plugin.run("a\ud800", session=uuid.UUID(int=1), tags={1: Hostile()}) as run:
        with run.model(Hostile(), provider=7) as call:
            call.usage(input_tokens=Decimal(3), output_tokens=Hostile(), reasoning_tokens=2.0)
            call.cost(Hostile())
        for value in (Hostile(), cycle, 10**5000, b"\xff", float("nan"), "x" * 5_000_000):
            with run.tool(None, call_id=value, attempt=value) as tool:
                tool.set(x=value)
                tool.content("tool.output", value)
    assert plugin.flush()
    spans = backend.spans(8)
    assert spans[0].name == "invoke_agent a\ufffd"
    assert spans[0].attributes["runtrace.tag.1"] == "<Hostile>"
    assert named(spans, "chat <Hostile>").attributes["gen_ai.usage.input_tokens"] == 3


def test_arguments_that_misbehave_never_raise_into_the_host(stack, new_plugin):
    class Unprintable(Exception):
        __str__ = Hostile.__repr__

    plugin = new_plugin(stack.sidecar.grpc, stack.service, content=True, errors=3)
    plugin.run("a", parent="not a saved context").end()
    plugin.run(Hostile(), kind=Hostile(), session=Hostile()).end(Hostile(), Hostile())
    with pytest.raises(Unprintable), plugin.session(Hostile(), tags=Hostile()), plugin.run("b"):
        raise Unprintable
    for junk in (None, Hostile(), {}, a_run(spans=[a_span(status=Hostile())])):
        plugin.export(junk)
    assert not plugin.flush()
    assert (plugin.stats().exported, plugin.stats().failed) == (3, 4)
    assert plugin.stats().failures[-1].message.startswith("spans[0].status: must be")


def test_disabled_it_records_and_sends_nothing(stack, run_script):
    source = """if True:
        import threading, runtrace
        plugin = runtrace.Plugin()
        with plugin.run("a") as run, run.tool("t"):
            plugin.export({})
        print(plugin.flush(), threading.active_count(), plugin.stats().failed)
    """
    assert run_script(source, stack.env | {"RUNTRACE_DISABLED": "TRUE"}).stdout == "True 1 0\n"
    assert stack.spans() == []


@pytest.mark.parametrize("options", [{"max_queued": 0}, {"timeout": -1}, {"content": ["prompt"]}])
def test_a_bad_option_is_refused_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Plugin(**options)


def test_one_session_block_can_be_entered_again_and_at_once(stack):
    plugin = stack.plugin
    tagged, other = plugin.session(tags={"a": 1}), plugin.session(user="u")

    async def request(name):
        with plugin.run(name, session=name) as run:
            with tagged, other, tagged:
                await asyncio.sleep(0)
                plugin.run(f"{name}-child").end()
            assert plugin.current() is run

    async def main():
        await asyncio.gather(request("a"), request("b"))

    asyncio.run(main())
    spans = stack.spans()
    for name in "ab":
        child = named(spans, f"invoke_agent {name}-child")
        assert child.parent == named(spans, f"invoke_agent {name}").id
        assert child.attributes["gen_ai.conversation.id"] == name


def test_a_second_end_amid_the_first_takes_nothing_away(stack, monkeypatch):
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: run.end() or encode(*given))
    with stack.plugin.run("a") as run:
        run.tool("t").end()
    assert len(stack.spans()) == 2


def test_late_usage_and_a_tools_cost_reach_the_metrics_once(stack):
    with stack.plugin.run("a") as run:
        (early := run.model("early")).end()
        slow = run.model("slow")
        with run.tool("t") as tool:
            tool.cost(2)
    early.usage(input_tokens=7)
    slow.end()
    assert stack.plugin.flush(None)
    metrics, service = stack.sidecar.metrics(), {"service": stack.service}
    assert (metrics("tokens_total", **service), metrics("cost_total", **service)) == (7, 2)
    assert metrics("model_calls_total", model="slow", **service) == 1


def test_too_much_content_or_a_nan_does_not_cost_the_run(stack, new_plugin):
    plugin = new_plugin(stack.sidecar.grpc, stack.service, content=True, timeout=float("inf"))
    with plugin.run("long") as run:
        for _ in range(300):
            with run.model("m") as call:
                call.content("model.input", ["x" * 100_000] * 4)
    plugin.export(a_run(attributes={"score": float("nan")}))
    assert plugin.flush(20)
    assert len(stack.spans()) == 302


def test_aflush_needs_none_of_the_loops_threads(stack):
    async def main():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, release.wait, 60)
        assert await stack.plugin.aflush()
        assert not busy.done()
        release.set()

    asyncio.run(main())
