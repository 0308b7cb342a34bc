import asyncio

import agents
import pytest
from agents.testing import ScriptedModel, assistant_message
from agents.tracing import get_trace_processors
from agents.usage import Usage
from opentelemetry.sdk.trace import TracerProvider

from runtrace.plugin import openai_agents
from tests.adapters.rigs import DELEGATION, new_rig, total
from tests.adapters.rigs.script import prompt
from tests.adapters.rigs.truth import assert_true_totals
from tests.support.otlp import named, outline


def test_upload_is_left_alone_unless_asked(run_script):
    source = """if True:
        import runtrace
        from agents.tracing import get_trace_processors
        from runtrace.plugin.openai_agents import attach
        plugin = runtrace.Plugin()
        for options in ({}, {"keep_openai_upload": False}):
            handle = attach(plugin, **options)
            print(*(type(each).__name__ for each in get_trace_processors()))
            handle.detach()
        print(*(type(each).__name__ for each in get_trace_processors()))
    """
    lines = run_script(source, {"RUNTRACE_DISABLED": "true"}).stdout.splitlines()
    assert lines == ["BatchTraceProcessor _Processor", "_Processor", "BatchTraceProcessor"]


def test_named_traces_custom_models_and_no_task_spans(stack, attached):
    rig = new_rig("openai_agents")
    assert get_trace_processors() == ()
    attached(openai_agents)
    assert len(get_trace_processors()) == 1
    used = Usage(requests=1, input_tokens=7, output_tokens=1)
    custom = agents.Agent(
        "custom", model=ScriptedModel([[assistant_message("hi")]], default_usage=used)
    )
    bare = agents.RunConfig(tracing={"include_task_and_turn_spans": False})
    with agents.trace("desk"):
        agents.Runner.run_sync(rig.agent, prompt("ask_expert"), run_config=bare)
        agents.Runner.run_sync(custom, "hello")
    spans = stack.spans()
    expected = [*DELEGATION, "invoke_agent custom", "  chat"]
    assert outline(spans) == ["invoke_workflow desk", *(f"  {line}" for line in expected)]
    assert total(spans, "input_tokens") == 407


def test_a_rejected_call_is_no_error(stack, attached):
    rig = new_rig("openai_agents")
    attached(openai_agents)

    async def reject():
        with TracerProvider().get_tracer("web").start_as_current_span("request"):
            state = (await agents.Runner.run(rig.agent, prompt("guarded"))).to_state()
        state.reject(state.get_interruptions()[0])
        await agents.Runner.run(rig.agent, state)

    asyncio.run(reject())
    assert not any(span.is_error for span in stack.spans())
    assert [span.status for span in stack.spans() if span.run_id] == ["paused", "completed"]
    assert len({span.trace for span in stack.spans()}) == 1


def test_a_sub_agents_approval_pauses_its_caller_until_it_is_given(stack, attached):
    rig = new_rig("openai_agents")
    attached(openai_agents)
    sub = rig.expert.as_tool("sub", "A tool.", input_builder=lambda _: prompt("guarded"))
    rig.agent.tools.append(sub)
    state = agents.Runner.run_sync(rig.agent, prompt("sub")).to_state()
    state.approve(state.get_interruptions()[0])
    agents.Runner.run_sync(rig.agent, state)
    spans = sorted(stack.spans(), key=lambda span: span.raw.start_time_unix_nano)
    statuses = [span.status for span in spans if span.name != "chat m"]
    assert statuses == ["paused"] * 4 + ["completed"] * 4
    assert (len({span.trace for span in spans}), total(spans, "input_tokens")) == (1, 400)


def test_a_model_called_by_a_tool_counts_and_too_many_turns_has_a_code(stack, attached):
    rig = new_rig("openai_agents")
    attached(openai_agents)

    @agents.function_tool
    async def direct(input: str):
        unused = dict.fromkeys(("previous_response_id", "conversation_id", "prompt"))
        settings, tracing = agents.ModelSettings(), agents.ModelTracing.ENABLED
        await rig.model.get_response(None, prompt(), settings, [], None, [], tracing, **unused)

    rig.agent.tools.append(direct)
    handlers = {"max_turns": lambda _: "sorry"}
    agents.Runner.run_sync(rig.agent, prompt("direct"), max_turns=1, error_handlers=handlers)
    spans = stack.spans()
    assert outline(spans) == [
        "invoke_agent coordinator [failed MaxTurnsExceeded]",
        "  chat m",
        "  execute_tool direct",
        "    chat m",
    ]
    assert total(spans, "input_tokens") == 200


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize("mode", ["arun", "stream"])
def test_each_retry_is_a_span_with_its_own_outcome(stack, server, attached, protocol, mode):
    rig = new_rig(f"openai_agents+{protocol}", server, "flaky")
    attached(openai_agents)
    rig.agent.model_settings.retry = agents.ModelRetrySettings(
        max_retries=2, backoff={"initial_delay": 0.001}, policy=lambda _: True
    )
    asyncio.run(getattr(rig, mode)(prompt()))
    assert len(server.served) == 3
    assert_true_totals(stack.spans(), server.served)


def test_with_sensitive_data_off_a_call_keeps_its_model(stack, server, attached):
    rig = new_rig("openai_agents+responses", server)
    attached(openai_agents)
    config = agents.RunConfig(trace_include_sensitive_data=False)
    agents.Runner.run_sync(rig.agent, prompt("lookup"), run_config=config)
    assert_true_totals(stack.spans(), server.served)


def test_only_the_call_that_waited_was_rejected_whatever_the_message(stack, server, attached):
    rig = new_rig("openai_agents+responses", server)
    attached(openai_agents)

    async def reject():
        state = (await agents.Runner.run(rig.agent, prompt("guarded", beside="lookup"))).to_state()
        state.reject(state.get_interruptions()[0], rejection_message="Not today.")
        await agents.Runner.run(rig.agent, state)

    asyncio.run(reject())
    events = [event for span in stack.spans() for event in span.events]
    decided = [about for name, about in events if name == "approval.resolved"]
    assert [(each["gen_ai.tool.name"], each["runtrace.approval.decision"]) for each in decided] == [
        ("guarded", "rejected")
    ]


def test_a_guardrail_has_its_own_operation(stack, attached):
    rig = new_rig("openai_agents")
    attached(openai_agents)
    passes = agents.GuardrailFunctionOutput(None, tripwire_triggered=False)
    rig.agent.input_guardrails = [agents.InputGuardrail(lambda *_: passes, name="polite")]
    rig.run(prompt())
    assert named(stack.spans(), "polite").attributes["gen_ai.operation.name"] == "guardrail"
