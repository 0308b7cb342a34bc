import asyncio
from contextlib import suppress

import pytest
from pydantic_ai import Agent, capabilities
from pydantic_ai.models.fallback import FallbackModel

from runtrace.plugin import pydantic_ai
from tests.adapters.rigs import clients, new_rig, total
from tests.adapters.rigs.pydantic_ai import Scripted
from tests.adapters.rigs.script import ModelDown, World, prompt
from tests.adapters.rigs.truth import assert_true_totals, model_calls
from tests.support.otlp import outline


@pytest.fixture
def rig(stack):
    return new_rig("pydantic_ai").attach(stack.plugin)


def test_an_open_stream_adopts_no_other_run(rig, stack):
    async def two_streams():
        async with (
            rig.agent.run_stream(prompt()) as first,
            rig.expert.run_stream(prompt()) as second,
        ):
            await first.get_output(), await second.get_output()

    asyncio.run(two_streams())
    assert len({span.trace for span in stack.spans()}) == 2


def test_an_approval_through_run_stream_resumes_in_one_trace(rig, stack):
    async def pause():
        async with rig.agent.run_stream(prompt("guarded")) as stream:
            await stream.get_output()
            return stream.all_messages_json()

    rig.resume(asyncio.run(pause()))
    paused, resumed = (span for span in stack.spans() if span.run_id)
    assert (paused.status, resumed.parent) == ("paused", paused.id)


@pytest.mark.newest
def test_a_compaction_counts_although_the_run_then_fails(rig, stack):
    with pytest.raises(ModelDown):
        rig.compact(prompt(model_fails=True))
    assert total(stack.spans(), "input_tokens") == 100
    assert stack.sidecar.metrics()("compactions_total", service=stack.service) == 1


@pytest.mark.newest
def test_the_attempt_before_a_fallback_shows(rig, stack):
    down = World()
    down.turn = lambda *_: World().turn(prompt(model_fails=True), 0, None)
    model = FallbackModel(Scripted(down), Scripted(rig.world), fallback_on=ModelDown)
    Agent(model, name="a", capabilities=rig.capabilities).run_sync(prompt())
    assert outline(stack.spans()) == ["invoke_agent a", "  chat m [failed ModelDown]", "  chat m"]


def models(server, *names):
    return [clients.pydantic_ai("chat", server.url, name) for name in names]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("names", "plan"),
    [(["down", "m"], {}), (["down", "flaky"], {}), (["down", "m", "n"], {"error": "overflow"})],
)
def test_each_attempt_is_charged_to_its_own_model(rig, stack, server, names, plan, streams):
    def is_down(error):
        return error.status_code == 500

    model = FallbackModel(*models(server, *names), fallback_on=is_down)
    rig.agent = Agent(model, name="a", capabilities=rig.capabilities)
    with suppress(Exception):
        asyncio.run((rig.stream if streams else rig.arun)(prompt(**plan)))
    spans = stack.spans()
    assert_true_totals(spans, server.served)
    first, second = model_calls(spans)
    assert first.raw.end_time_unix_nano <= second.raw.start_time_unix_nano
    assert {call.attributes["gen_ai.provider.name"] for call in (first, second)} == {"openai"}


@pytest.mark.newest
def test_retries_and_fallbacks_by_capability_show_too(rig, stack, server):
    down, flaky, spare = models(server, "down", "flaky", "m")
    retrying = capabilities.RetryOnModelErrors(max_attempts=3, initial_delay=0)
    for model, extra in ((down, capabilities.ModelFallback(spare)), (flaky, retrying)):
        Agent(model, capabilities=[*rig.capabilities, extra]).run_sync(prompt())
    assert len(server.served) == 5
    assert_true_totals(stack.spans(), server.served)


def test_a_stream_that_its_reader_leaves_is_cancelled(rig, stack, server):
    async def leave():
        agent = Agent(*models(server, "m"), name="a", capabilities=rig.capabilities)
        async with agent.run_stream(prompt()) as stream:
            async for _ in stream.stream_text(debounce_by=None):
                break

    asyncio.run(leave())
    assert outline(stack.spans()) == ["invoke_agent a [cancelled]", "  chat m [cancelled]"]


def test_attach_covers_an_agent_with_no_edit_until_it_is_detached(stack, attached):
    agent = Agent("test", name="plain")
    handle = attached(pydantic_ai)
    agent.run_sync("hi")
    Agent("test", name="both", capabilities=[pydantic_ai.capability(stack.plugin)]).run_sync("hi")
    handle.detach()
    agent.run_sync("hi")
    expected = ["invoke_agent plain", "  chat test", "invoke_agent both", "  chat test"]
    assert outline(stack.spans()) == expected
