"""Our spans are current in OpenTelemetry, and the host is none the worse for it."""

import asyncio
import gc
import weakref

import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

from tests.support.otlp import named


@pytest.fixture
def tracer():
    return TracerProvider().get_tracer("host")


def injected():
    propagate.inject(headers := {})
    return headers


def test_a_span_and_a_request_inside_a_tool_are_the_tools(stack, tracer):
    with stack.plugin.run("a") as run, run.tool("t") as tool:
        assert injected() == {"traceparent": tool.traceparent}
        get = tracer.start_span("GET")
    assert trace.get_current_span() is trace.INVALID_SPAN
    ours = named(stack.spans(), "execute_tool t")
    assert (f"{get.context.trace_id:032x}", f"{get.parent.span_id:016x}") == (ours.trace, ours.id)


def test_what_the_host_writes_reaches_its_own_span_and_its_baggage_stays(stack, tracer):
    with tracer.start_as_current_span("request") as request:
        token = context.attach(baggage.set_baggage("k", "v"))
        before = context.get_current()
        with stack.plugin.run("a") as run, run.tool("t"):
            current = trace.get_current_span()
            assert (current.is_recording(), current.name) == (True, "request")
            current.set_attribute("k", 1), current.add_event("e")
            assert injected()["baggage"] == "k=v"
        assert context.get_current() is before
        context.detach(token)
    assert (dict(request.attributes), request.events[0].name) == ({"k": 1}, "e")


def test_a_request_that_is_not_sampled_stays_so(stack, tracer):
    header = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-00"}
    token = context.attach(propagate.extract(header))
    with stack.plugin.run("a") as run, run.tool("t"):
        assert injected() == header
        assert not tracer.start_span("GET").is_recording()
    context.detach(token)


def test_with_no_request_the_hosts_sampler_decides(stack, monkeypatch):
    provider = TracerProvider(ParentBased(ALWAYS_OFF))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    with stack.plugin.run("a"):
        assert not provider.get_tracer("host").start_span("GET").is_recording()


def test_at_each_yield_the_consumer_has_its_own_span(stack, tracer):
    def stream(name):
        with stack.plugin.run(name) as run:
            for _ in range(2):
                yield injected()["traceparent"][:52] == run.traceparent[:52]

    with tracer.start_as_current_span("request") as request:
        for pair in zip(stream("a"), stream("b"), strict=True):
            assert pair == (True, True)
            assert trace.get_current_span() is request
            assert tracer.start_span("GET").parent == request.context
        assert trace.get_current_span() is request


def test_a_generator_that_ends_under_another_span_leaves_that_one_current(stack, tracer, caplog):
    async def stream():
        with stack.plugin.run("a"):
            yield

    async def main():
        generator = stream()
        with tracer.start_as_current_span("first"):
            await anext(generator)
        with tracer.start_as_current_span("second") as second:
            await asyncio.create_task(generator.aclose())
            assert trace.get_current_span() is second
        assert trace.get_current_span() is trace.INVALID_SPAN

    asyncio.run(main())
    assert not caplog.text


def test_a_task_that_outlives_its_run_stays_under_it_but_keeps_no_earlier_run(stack):
    async def main():
        done, rounds = asyncio.Event(), []

        async def job(above):
            assert above in (None, injected().get("traceparent"))
            with stack.plugin.run("round") as run:
                rounds.append(weakref.ref(run))
                if len(rounds) < 10:
                    tasks.append(asyncio.create_task(job(run.traceparent)))
                else:
                    tasks.clear(), gc.collect(), done.set()
                    alive.extend(each for each in rounds if each())

        await job(None)
        await asyncio.wait_for(done.wait(), 10)

    tasks, alive = [], []
    asyncio.run(main())
    assert len(alive) <= 3


def test_a_plugin_that_is_turned_off_leaves_the_hosts_span_current(new_plugin, tracer, monkeypatch):
    monkeypatch.setenv("RUNTRACE_DISABLED", "true")
    with tracer.start_as_current_span("request") as request, new_plugin().run("a"):
        assert trace.get_current_span() is request
