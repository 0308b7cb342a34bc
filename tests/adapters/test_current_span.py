"""While a tool runs, its span is OpenTelemetry's current one, and the host is none the worse."""

import asyncio

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

from tests.adapters.rigs import new_rig
from tests.adapters.rigs.script import prompt
from tests.support.otlp import named


@pytest.fixture(params=["langgraph", "openai_agents", "pydantic_ai"])
def rig(request, stack):
    handle = (rig := new_rig(request.param)).attach(stack.plugin)
    yield rig
    handle.detach()


@pytest.mark.parametrize("mode", ["run", "arun", "stream"])
def test_a_tools_own_span_is_its_child(rig, stack, mode, caplog):
    tracer, inside = TracerProvider().get_tracer("http"), []

    def fetch():
        trace.get_current_span().set_attribute("written", "in the tool")
        inside.append(tracer.start_span("GET"))

    async def awaited(request):
        await getattr(rig, mode)(prompt("ask_expert"))
        assert trace.get_current_span() is request

    rig.world.inside_tool = fetch
    with tracer.start_as_current_span("request") as request:
        before = context.get_current()
        rig.run(prompt("ask_expert")) if mode == "run" else asyncio.run(awaited(request))
        assert (trace.get_current_span(), context.get_current()) == (request, before)
    spans, [get] = stack.spans(), inside
    tool = named(spans, "execute_tool lookup")
    assert (f"{get.context.trace_id:032x}", f"{get.parent.span_id:016x}") == (tool.trace, tool.id)
    assert request.attributes["written"] == "in the tool"
    assert not any(span.links for span in spans)
    assert "Failed to detach" not in caplog.text


def test_a_streams_reader_keeps_its_own_span(rig):
    async def read(request):
        seen = [trace.get_current_span() async for _ in rig.events(prompt("lookup"))]
        assert len(seen) > 1
        assert {*seen, trace.get_current_span()} == {request}

    with TracerProvider().get_tracer("web").start_as_current_span("request") as request:
        asyncio.run(read(request))
