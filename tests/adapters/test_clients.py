"""Plain `openai` and `anthropic` calls, and `runtrace.attach()`."""

import asyncio
import gc
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import openai
import pydantic
import pytest
from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor
from opentelemetry.sdk.trace import TracerProvider

from runtrace.plugin import anthropic as anthropic_adapter
from runtrace.plugin import openai as openai_adapter
from runtrace.plugin import opentelemetry
from tests.adapters.rigs import DELEGATION, new_rig
from tests.adapters.rigs.clients import CLIENTS, client
from tests.adapters.rigs.script import prompt
from tests.adapters.rigs.truth import assert_true_totals, model_calls
from tests.support.otlp import outline
from tests.support.runs import CANARY, ROOT
from tests.support.sidecar import run

PROTOCOLS = pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])


@pytest.fixture(autouse=True)
def _clients(attached):
    attached(openai_adapter), attached(anthropic_adapter)


def request(protocol, server, text, method="create", asynchronous=False, **more):
    api, asked = client(protocol, server.url, asynchronous), [{"role": "user", "content": text}]
    if protocol == "responses":
        return getattr(api.responses, method)(model="m", input=asked, max_output_tokens=64, **more)
    if protocol == "chat" and (more.get("stream") or method == "stream"):
        more["stream_options"] = {"include_usage": True}
    resource = api.messages if protocol == "anthropic" else api.chat.completions
    return getattr(resource, method)(model="m", messages=asked, max_tokens=64, **more)


async def in_every_way(protocol, server, text):
    request(protocol, server, text)
    request(protocol, server, text, "parse")
    list(request(protocol, server, text, stream=True))
    with request(protocol, server, text, "stream") as stream:
        list(stream)
    await request(protocol, server, text, asynchronous=True)
    await request(protocol, server, text, "parse", True)
    [each async for each in await request(protocol, server, text, asynchronous=True, stream=True)]
    async with request(protocol, server, text, "stream", True) as stream:
        [each async for each in stream]


@PROTOCOLS
def test_every_way_to_call_is_one_span_of_the_enclosing_run(stack, server, protocol):
    with stack.plugin.run("mine"):
        asyncio.run(in_every_way(protocol, server, prompt(cache_writes=30)))
    spans = stack.spans()
    assert outline(spans) == ["invoke_agent mine"] + ["  chat m"] * 8
    assert_true_totals(spans, server.served)
    keys = ("response.id", "response.model", "request.max_tokens")
    seen = [[call.attributes[f"gen_ai.{key}"] for key in keys] for call in model_calls(spans)]
    assert seen == [[each.id, each.answered, 64] for each in server.served]
    assert CANARY.encode() not in b"".join(stack.backend.accepted)


@PROTOCOLS
@pytest.mark.parametrize(
    ("error", "code"), [("overflow", "ContextWindowExceeded"), ("rate_limit", "RateLimited")]
)
def test_a_failed_call_outside_any_run(stack, server, protocol, error, code):
    with pytest.raises(Exception, match=CANARY):
        request(protocol, server, prompt(error=error))
    expected = [f"invoke_workflow chat [failed {code}]", f"  chat m [failed {code}]"]
    assert outline(stack.spans()) == expected


@PROTOCOLS
@pytest.mark.parametrize("closed", [False, True])
def test_an_abandoned_stream_is_cancelled_and_encloses_nothing(stack, server, protocol, closed):
    with stack.plugin.run("mine") as mine:
        stream = request(protocol, server, prompt(), stream=True)
        next(stream)
        assert stack.plugin.current() is mine
        if closed:
            stream.close()
        del stream
        gc.collect()
    assert outline(stack.spans()) == ["invoke_agent mine", "  chat m [cancelled]"]


def test_a_call_that_was_billed_and_then_raised_keeps_its_tokens(stack, server):
    shape, text = pydantic.create_model("Shape", x=int), prompt(cut=True, client_raises=True)
    with pytest.raises(openai.LengthFinishReasonError):
        request("chat", server, text, "parse", response_format=shape)
    assert_true_totals(stack.spans(), server.served)


def test_embeddings_are_model_calls_of_their_own_operation(stack, server):
    with stack.plugin.run("indexer"):
        client("chat", server.url, False).embeddings.create(model="e", input="text")
        asyncio.run(client("chat", server.url).embeddings.create(model="e", input="text"))
    spans = stack.spans()
    assert outline(spans) == ["invoke_agent indexer"] + ["  embeddings e"] * 2
    assert {call.attributes["gen_ai.operation.name"] for call in model_calls(spans)} == {
        "embeddings"
    }
    assert_true_totals(spans, server.served)
    assert stack.sidecar.metrics()("tokens_total", service=stack.service, type="input") == 200


@pytest.mark.parametrize("mode", ["run", "stream"])
@pytest.mark.parametrize("setup", CLIENTS)
def test_a_call_that_two_hooks_see_counts_once(stack, server, setup, mode):
    rig = new_rig(setup, server)
    rig.world.inside_tool = lambda: request("chat", server, prompt())
    handle = rig.attach(stack.plugin)
    text = prompt("ask_expert")
    rig.run(text) if mode == "run" else asyncio.run(rig.stream(text))
    handle.detach()
    spans = stack.spans()
    assert outline(spans) == [*DELEGATION[:6], "        chat m", *DELEGATION[6:]]
    assert sum(call.attributes["gen_ai.usage.input_tokens"] for call in model_calls(spans)) == 500


def test_a_call_inside_the_hosts_own_model_span_is_that_span(stack, server):
    with stack.plugin.run("mine") as mine, mine.model("m"):
        request("chat", server, prompt())
    assert outline(stack.spans()) == ["invoke_agent mine", "  chat m"]


@pytest.mark.newest
def test_the_clients_own_span_is_the_same_call(stack, server, attached):
    provider = TracerProvider()
    attached(opentelemetry, provider)
    api = client("anthropic", server.url, False)
    api = api.with_options(open_telemetry={"tracer_provider": provider})
    asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
    api.messages.create(**asked)
    with api.messages.stream(**asked) as stream:
        list(stream)
    assert_true_totals(stack.spans(), server.served)
    assert not AnthropicInstrumentor().is_instrumented_by_opentelemetry


HOST = """if True:
    import json, sys, runtrace
    from opentelemetry import trace
    from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent, InstrumentationSettings
    from types import SimpleNamespace
    from tests.adapters.rigs import clients
    from tests.adapters.test_clients import request

    server, ours_first = SimpleNamespace(url={url!r}), {ours_first}
    agent = Agent(clients.pydantic_ai("chat", server.url, "m"), name="made_before")
    if ours_first:
        runtrace.attach()
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    provider, theirs = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(theirs))
    trace.set_tracer_provider(provider)
    OpenAIInstrumentor().instrument(), AnthropicInstrumentor().instrument()
    Agent.instrument_all(InstrumentationSettings(include_content=False))
    if not ours_first:
        runtrace.attach()
    for protocol in ("chat", "responses", "anthropic"):
        request(protocol, server, "hi")
        list(request(protocol, server, "hi", stream=True))
        with request(protocol, server, "hi", "stream") as stream:
            list(stream)
    agent.run_sync("hi")
    spans = theirs.get_finished_spans()
    key = "gen_ai.usage.input_tokens"
    print(json.dumps([(each.name, each.attributes.get(key)) for each in spans]))
"""


@pytest.mark.backends  # Slow, since it imports every runtime.
@pytest.mark.parametrize("ours_first", [False, True])
def test_attach_covers_all_and_a_host_still_gets_its_own_spans(
    stack, server, run_script, ours_first
):
    source = HOST.format(url=server.url, ours_first=ours_first)
    result = run_script(source, stack.env | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0, result.stderr
    theirs = json.loads(result.stdout)
    assert theirs.count(["chat m", 100]) == 9 + 2  # Pydantic AI's own span, and its client's.
    assert ["invoke_agent made_before", None] in theirs
    spans = stack.spans()
    assert outline(spans) == ["invoke_workflow chat", "  chat m"] * 9 + [
        "invoke_agent made_before",
        "  chat m",
    ]
    assert_true_totals(spans, server.served)
    is_uncovered = ours_first and bool(find_spec("strands"))
    assert ("strands is installed but not covered" in result.stderr) == is_uncovered


@pytest.mark.backends
def test_opentelemetry_instrument_attaches_with_no_edit(stack, tmp_path):
    source = "import pydantic_ai; pydantic_ai.Agent('test', name='plain').run_sync('hi')"
    exporters = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}
    tool = Path(sys.executable).with_name("opentelemetry-instrument")
    result = run([tool, sys.executable, "-c", source], stack.env | exporters)
    assert result.returncode == 0, result.stderr
    assert outline(stack.spans()) == ["invoke_agent plain", "  chat test"]
