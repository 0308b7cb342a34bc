"""With both gates open, each adapter gives what was said, in the GenAI conventions' shapes."""

import asyncio
import dataclasses
import json
from contextlib import suppress

import pydantic
import pydantic_ai.capabilities
import pytest

from runtrace.plugin import anthropic, openai
from runtrace.plugin.pydantic_ai import capability
from runtrace.plugin.reading import messages
from tests.adapters.rigs import new_rig
from tests.adapters.rigs.clients import CLIENTS
from tests.adapters.rigs.script import ANSWER, prompt
from tests.adapters.rigs.truth import model_calls
from tests.adapters.test_clients import request
from tests.support.backend import Backend
from tests.support.otlp import named
from tests.support.runs import CANARY
from tests.support.sidecar import Sidecar


@pytest.fixture(scope="module")
def open_sidecar(tmp_path_factory):
    backend = Backend().start()
    sidecar = Sidecar(tmp_path_factory.mktemp("open"), "--content", "all", env=backend.env).start()
    sidecar.backend = backend
    yield sidecar
    sidecar.kill()
    backend.stop()


@pytest.fixture
def plugin(open_sidecar, new_plugin):
    open_sidecar.backend.accepted.clear()
    return new_plugin(open_sidecar.grpc, content=True)


@pytest.fixture
def spans(plugin, open_sidecar):
    def exported():
        assert plugin.flush(20)
        open_sidecar.drained()
        return open_sidecar.backend.spans()

    return exported


def said(span, way):
    return [
        (each["role"], *each["parts"])
        for each in json.loads(span.attributes[f"gen_ai.{way}.messages"])
        if each["role"] != "system"
    ]


def text(content):
    return {"type": "text", "content": content}


@pytest.mark.parametrize("mode", ["arun", "stream"])
@pytest.mark.parametrize("setup", CLIENTS)
def test_a_runs_a_calls_and_a_tools_input_and_output(plugin, spans, server, setup, mode):
    rig, asked = new_rig(setup, server), prompt("lookup")
    handle = rig.attach(plugin)
    asyncio.run(getattr(rig, mode)(asked))
    handle.detach()
    found = spans()
    run, tool = named(found, "invoke_agent coordinator"), named(found, "execute_tool lookup")
    first, second = model_calls(found)
    arguments = {"input": prompt("lookup")}
    call = {"type": "tool_call", "id": "call_lookup_0", "name": "lookup", "arguments": arguments}

    assert said(run, "input") == said(first, "input") == [("user", text(asked))]
    assert said(first, "output") == [("assistant", call)]
    *history, (role, result) = said(second, "input")
    assert history == [("user", text(asked)), ("assistant", call)]
    assert (role, result["type"], result["id"]) == ("tool", "tool_call_response", call["id"])
    assert CANARY in json.dumps(result["response"])
    assert said(second, "output") == [("assistant", text(ANSWER))]
    assert (run.attributes["input.value"], run.attributes["output.value"].strip()) == (
        asked,
        ANSWER,
    )
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == arguments
    assert CANARY in tool.attributes["gen_ai.tool.call.result"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_a_plain_calls_messages(plugin, spans, server, protocol, stream):
    handle = (anthropic if protocol == "anthropic" else openai).attach(plugin)
    answer = request(protocol, server, "my key is sk-" + "a1" * 12, stream=stream)
    list(answer)
    handle.detach()
    [call] = model_calls(spans())
    assert said(call, "input") == [("user", text("my key is [REDACTED]"))]
    assert said(call, "output") == [("assistant", text(ANSWER))]


@pytest.mark.parametrize("setup", [each for each in CLIENTS if each.endswith("+chat")])
def test_an_errors_text_fills_the_status_and_an_invented_name_is_content(
    plugin, spans, server, setup
):
    rig = new_rig(setup, server)
    handle = rig.attach(plugin)
    with pytest.raises(Exception, match=CANARY):
        rig.run(prompt(error="down"))
    [call] = model_calls(spans())
    assert CANARY in call.raw.status.message
    assert call.is_error
    with suppress(Exception):
        rig.run(prompt("ghost"))
    handle.detach()
    tool = named(spans(), "execute_tool unknown")
    assert "ghost" in tool.attributes["gen_ai.tool.call.arguments"] + tool.raw.status.message


@pytest.mark.parametrize("setup", CLIENTS)
def test_with_the_plugins_gate_shut_nothing_is_read(stack, server, monkeypatch, setup):
    for reader in ("message", "plain", "parsed", "text"):
        monkeypatch.setattr(getattr(messages, reader), "__code__", (lambda *_: 1 / 0).__code__)
    handle = (rig := new_rig(setup, server)).attach(stack.plugin)
    rig.run(prompt("ask_expert"))
    handle.detach()
    assert stack.plugin.stats().errors == 0


def test_a_long_conversation_keeps_its_instructions_and_its_latest_turns(plugin, spans):
    turns = [messages.message("user", [messages.text(f"{n} " + "語" * 9000)]) for n in range(50)]
    with plugin.run("a") as run, run.model("m") as call:
        messages.note_prompt(
            call, [messages.message("system", [messages.text("Be kind.")]), *turns]
        )
    sent = json.loads(model_calls(spans())[0].attributes["gen_ai.input.messages"])
    assert sent[0]["parts"] == [text("Be kind.")]
    assert sent[-1]["parts"][0]["content"].startswith("49 ")


def test_a_models_or_a_dataclasss_hidden_fields_stay_hidden():
    @dataclasses.dataclass
    class Account:
        owner: object
        pin: str = dataclasses.field(repr=False)

    class Owner(pydantic.BaseModel):
        name: str
        ssn: str = pydantic.Field(exclude=True)

    assert messages.plain([Account(Owner(name="n", ssn="1"), "2")]) == [{"owner": {"name": "n"}}]


def test_a_prompt_is_as_pydantic_ais_history_processors_left_it(plugin, spans):
    def scrub(history):
        return [pydantic_ai.ModelRequest.user_text_prompt("scrubbed")]

    processing = pydantic_ai.capabilities.ProcessHistory(scrub)
    pydantic_ai.Agent("test", capabilities=[capability(plugin), processing]).run_sync(CANARY)
    assert said(model_calls(spans())[0], "input") == [("user", text("scrubbed"))]
