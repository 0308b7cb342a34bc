import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased, TraceIdRatioBased
from opentelemetry.trace import SpanKind

from runtrace.plugin import opentelemetry
from tests.adapters.rigs import total
from tests.support.otlp import outline
from tests.support.runs import CANARY


def test_it_counts_a_call_once_and_leaves_other_processors_alone(stack, attached):
    provider, theirs = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(theirs))
    attached(opentelemetry, provider)
    span = provider.get_tracer("framework").start_as_current_span
    usage = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 9}
    call = usage | {"gen_ai.operation.name": "chat"}
    with (
        span("GET /"),
        span("invoke_agent a", attributes=usage),
        span("call_llm", attributes=usage),
    ):
        with span("generate_content m", attributes=call), span("chat m", attributes=call):
            pass
        with span("compact_events token_threshold"):
            pass
    with span(f"chat about {CANARY}"), span("chat m", attributes=call):
        pass
    spans = stack.spans()
    assert outline(spans) == ["invoke_agent a", "  chat m", "invoke_workflow chat", "  chat m"]
    assert total(spans, "input_tokens") == 18
    assert spans[0].events == [("context.compacted", {})]
    assert len(theirs.get_finished_spans()) == 8
    assert provider.force_flush()


def test_usage_on_only_one_of_two_nested_spans_counts_once(stack, attached):
    provider = TracerProvider()
    attached(opentelemetry, provider)
    span = provider.get_tracer("framework").start_as_current_span
    bare = {"gen_ai.operation.name": "chat"}
    counted = bare | {"gen_ai.usage.input_tokens": 9}
    with span("invoke_agent a"), span("chat"):
        for outer, inner in ((bare, counted), (counted, bare)):
            with span("chat", attributes=outer), span("chat", attributes=inner):
                pass
    assert (len(stack.spans()), total(stack.spans(), "input_tokens")) == (3, 18)


def test_a_request_that_is_not_sampled_still_gives_its_run(stack, run_script):
    source = """if True:
        import runtrace
        from opentelemetry import propagate, trace
        from runtrace.plugin.opentelemetry import attach
        attach(runtrace.Plugin())
        request = propagate.extract({"traceparent": f"00-{'1' * 32}-{'2' * 16}-00"})
        trace.get_tracer("framework").start_span("invoke_agent a", request).end()
    """
    assert run_script(source, stack.env).stderr == ""
    assert [span.links for span in stack.spans()] == [[("1" * 32, "2" * 16)]]


@pytest.mark.parametrize(
    ("sampler", "disabled", "words"),
    [
        (TraceIdRatioBased(0.1), "", "drops runs,"),
        (ALWAYS_OFF, "", "drops runs,"),
        (ParentBased(TraceIdRatioBased(0.99)), "", "drops runs,"),
        (ParentBased(ALWAYS_ON), "", "drops runs in unsampled requests"),
        (ALWAYS_ON, "true", "OTEL_SDK_DISABLED"),
        (ALWAYS_ON, "", None),
    ],
)
def test_it_says_what_blinds_it(attached, caplog, monkeypatch, sampler, disabled, words):
    monkeypatch.setenv("OTEL_SDK_DISABLED", disabled)
    attached(opentelemetry, TracerProvider(sampler))
    assert words in caplog.text if words else not caplog.text


@pytest.fixture
def span(attached):
    attached(opentelemetry, provider := TracerProvider())

    def start(name, kind=SpanKind.INTERNAL, operation=None, **more):
        given = {"operation.name": operation or name.split()[0]} | more
        attributes = {f"gen_ai.{key}": value for key, value in given.items()}
        return provider.get_tracer("x").start_as_current_span(name, None, kind, attributes)

    return start


def test_retrieval_memory_and_embeddings_keep_their_operations(stack, span):
    call = {"request.model": "e", "usage.input_tokens": 9}
    with span("invoke_agent a"):
        with span("retrieval manuals"), span("embeddings e", **call):
            pass
        with span("search_memory"), span("memory.add"):
            pass
    spans = stack.spans()
    assert outline(spans) == [
        "invoke_agent a",
        "  retrieval manuals",
        "    embeddings e",
        "  search_memory",
        "    create_memory",
    ]
    operations = {span.attributes["gen_ai.operation.name"] for span in spans}
    assert operations == {line.split()[0] for line in outline(spans)}


def test_an_mcp_server_in_this_process_is_not_a_second_call(stack, span):
    with span("invoke_agent a"), span("execute_tool find"), span("MCP send", SpanKind.CLIENT):
        with span("tools/call find", SpanKind.SERVER, "execute_tool"):
            pass
    assert outline(stack.spans()) == ["invoke_agent a", "  execute_tool find"]


def test_a_bare_call_goes_under_the_enclosing_run(stack, span):
    with stack.plugin.run("mine") as run, run.tool("t"), span("chat m", **{"request.model": "m"}):
        pass
    assert outline(stack.spans()) == ["invoke_agent mine", "  execute_tool t", "    chat m"]


@pytest.mark.newest
def test_a_real_mcp_server_in_this_process_serves_our_tool_under_its_span(stack, run_script):
    source = """if True:
        import asyncio, runtrace
        from mcp import Client
        from mcp.server import MCPServer
        from opentelemetry import trace
        from runtrace.plugin.opentelemetry import attach

        attach(plugin := runtrace.Plugin())
        server = MCPServer("s")

        @server.tool()
        def find() -> str:
            return f"{trace.get_current_span().get_span_context().trace_id:032x}"

        async def main():
            async with Client(server) as client:
                with plugin.run("a") as run, run.tool("find"):
                    assert (await client.call_tool("find")).content[0].text == run.trace_id

        asyncio.run(main())
    """
    result = run_script(source, stack.env)
    assert result.returncode == 0, result.stderr
    assert outline(stack.spans()) == ["invoke_agent a", "  execute_tool find"]
