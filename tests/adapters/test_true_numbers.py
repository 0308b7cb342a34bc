"""Each runtime on each real client, compared with what the mock model server served."""

import asyncio
from contextlib import suppress

import pytest

from tests.adapters.rigs import new_rig
from tests.adapters.rigs.clients import CLIENTS
from tests.adapters.rigs.script import prompt
from tests.adapters.rigs.truth import HAS_OLD_CLIENTS, assert_true_totals, model_calls
from tests.support.otlp import named
from tests.support.runs import CANARY

DROP_A_STREAMS_ID = ("langgraph+chat", "langgraph+anthropic", "openai_agents+chat")
MODES = pytest.mark.parametrize("mode", ["arun", "stream"])


@pytest.fixture(params=CLIENTS)
def setup(request):
    return request.param


@pytest.fixture
def ask(setup, stack, server):
    """Runs an agent, and gives its spans once they have proved true."""
    rig = new_rig(setup, server)
    handle = rig.attach(stack.plugin)

    def ask(mode, text, raises=()):
        with suppress(raises):
            asyncio.run(getattr(rig, mode)(text))
        spans = stack.spans()
        assert_true_totals(spans, server.served, setup)
        assert CANARY.encode() not in b"".join(stack.backend.accepted)
        return spans

    yield ask
    handle.detach()


@MODES
def test_each_call_has_its_tokens_and_its_metadata(ask, setup, server, mode):
    calls = model_calls(ask(mode, prompt("lookup", cache_writes=30)))
    for call, served in zip(calls, server.served, strict=True):
        seen = {key.removeprefix("gen_ai."): value for key, value in call.attributes.items()}
        expected = {
            "provider.name": "anthropic" if "anthropic" in setup else "openai",
            "request.max_tokens": 64,
            "request.temperature": 0.5,
            "response.model": served.answered,
            "response.id": served.id,
        }
        if setup.startswith("strands"):  # Its spans say none of this.
            expected = {"provider.name": "strands-agents"}
        elif mode == "stream" and setup in DROP_A_STREAMS_ID:
            expected["response.id"] = None
        assert {key: seen.get(key) for key in expected} == expected
        if (setup, mode) != ("openai_agents+chat", "stream"):  # It drops that too.
            [reason] = seen["response.finish_reasons"]
            asks_for_a_tool = served.tool and setup != "pydantic_ai+responses"  # It says "stop".
            assert reason.startswith("tool_" if asks_for_a_tool else ("stop", "end_turn"))


@MODES
@pytest.mark.parametrize(
    ("error", "code"), [("overflow", "ContextWindowExceeded"), ("rate_limit", "RateLimited")]
)
def test_an_overflow_and_a_rate_limit_have_one_code_each(ask, mode, error, code):
    spans = ask(mode, prompt(error=error), raises=Exception)
    assert {span.code for span in spans} == {code}


@MODES
@pytest.mark.parametrize("setup", [each for each in CLIENTS if each.endswith("+responses")])
def test_an_answer_that_was_cut_short_keeps_its_tokens(ask, setup, mode):
    raises = setup.startswith("openai_agents")
    spans = ask(mode, prompt(cut=True, client_raises=raises), raises=Exception)
    is_gone = raises and mode == "arun"  # Before any hook can see it.
    if not (is_gone or HAS_OLD_CLIENTS):
        assert model_calls(spans)[0].attributes["gen_ai.response.finish_reasons"] == ["length"]


def tools_in(spans):
    return [(span.name, span.status, span.code) for span in spans if "execute_tool" in span.name]


def test_a_tool_that_the_model_invented_is_a_failed_call_with_no_name(ask):
    spans = ask("arun", prompt(CANARY), raises=Exception)
    assert tools_in(spans) == [("execute_tool unknown", "failed", "UnknownTool")]


def test_arguments_of_the_wrong_shape_are_a_failed_call(ask):
    [(name, status, _)] = tools_in(ask("arun", prompt("lookup", arguments='{"input": [1]}')))
    assert (name, status) == ("execute_tool lookup", "failed")


@pytest.mark.parametrize("setup", [each for each in CLIENTS if each.endswith("+chat")][:3])
def test_arguments_that_are_not_json_are_a_failed_call(ask):
    spans = ask("arun", prompt("lookup", arguments="{nonsense"))
    assert tools_in(spans) == [("execute_tool lookup", "failed", "InvalidArguments")]


@MODES
@pytest.mark.parametrize("setup", [each for each in CLIENTS if not each.endswith("+chat")])
def test_tools_that_the_provider_runs_have_their_own_outcome(ask, mode):
    spans = ask(mode, prompt(hosted=True))
    hosted = [span for span in spans if span.parent == named(spans, "chat m").id]
    assert [span.status for span in hosted] == ["completed", "failed"]
    assert hosted[0].name == "execute_tool web_search"
