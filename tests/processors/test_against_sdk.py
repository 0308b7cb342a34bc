"""The same spans, written out by hand for opentelemetry-sdk and its encoder, equal ours."""

from opentelemetry import trace as api
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from runtrace.contract import ids
from tests.support.runs import TIMES, a_run, a_span, translate

START, END = 1_798_880_400_000_000_000, 1_798_880_401_500_000_000
TRACE, REMOTE, LINKED = 0x4BF92F3577B34DA6A3CE929D0E0E4736, 0x00F067AA0BA902B7, 0x1111111111111111

RUN = a_run(
    runId="r",
    rootRunId="r",
    sessionId="s",
    traceparent=f"00-{TRACE:032x}-{REMOTE:016x}-01",
    tags={"tier": "gold"},
    model={"provider": "acme", "model": "模型-7b"},
    usage={"inputTokens": 5_000_000_000},
    links=[{"relation": "resumes", "traceparent": f"00-{TRACE:032x}-{LINKED:016x}-01"}],
    annotations=[
        {
            "name": "context.compacted",
            "timestamp": TIMES["endedAt"],
            "attributes": {"estimatedTokens": 9000, "compactedTokens": 2500},
        }
    ],
    spans=[
        a_span(
            id="m",
            kind="model",
            usage={"inputTokens": 1200, "outputTokens": 0, "cacheReadTokens": 40},
            cost={"amount": 0.25, "currency": "USD"},
        ),
        a_span(
            id="t",
            parentId="m",
            status="failed",
            code="TimeoutError",
            attributes={"toolCallId": "call_1", "attempt": 2},
        ),
    ],
)


class GivenIds(RandomIdGenerator):
    def __init__(self):
        self._ids = iter([ids.run_span_id("r"), ids.span_id("r", "m"), ids.span_id("r", "t")])

    def generate_span_id(self):
        return int.from_bytes(next(self._ids))


def with_the_sdk():
    tracer = TracerProvider(id_generator=GivenIds()).get_tracer("runtrace")

    def start(name, parent, attributes, **options):
        shared = {"gen_ai.conversation.id": "s", "runtrace.status": "completed"}
        shared["runtrace.tag.tier"] = "gold"
        context = api.set_span_in_context(parent)
        return tracer.start_span(
            name, context, attributes=shared | attributes, start_time=START, **options
        )

    remote = api.NonRecordingSpan(api.SpanContext(TRACE, REMOTE, True, api.TraceFlags(1)))
    link = api.Link(api.SpanContext(TRACE, LINKED, False), {"runtrace.link.relation": "resumes"})
    run = start(
        "invoke_agent support",
        remote,
        {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "support",
            "runtrace.run.id": "r",
            "runtrace.run.root_id": "r",
            "runtrace.run.kind": "agent",
            "runtrace.usage.input_tokens": 5_000_000_000,
        },
        links=[link],
    )
    sizes = {"runtrace.compaction.tokens_before": 9000, "runtrace.compaction.tokens_after": 2500}
    run.add_event("context.compacted", sizes, END)
    call = start(
        "chat 模型-7b",
        run,
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "acme",
            "gen_ai.request.model": "模型-7b",
            "gen_ai.usage.input_tokens": 1200,
            "gen_ai.usage.output_tokens": 0,
            "gen_ai.usage.cache_read.input_tokens": 40,
            "runtrace.span.kind": "model",
            "runtrace.cost.amount": 0.25,
            "runtrace.cost.currency": "USD",
        },
        kind=api.SpanKind.CLIENT,
    )
    tool = start(
        "execute_tool search",
        call,
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.call.id": "call_1",
            "runtrace.span.kind": "tool",
            "runtrace.tool.attempt": 2,
            "runtrace.status": "failed",
            "runtrace.code": "TimeoutError",
            "error.type": "TimeoutError",
        },
    )
    tool.set_status(api.StatusCode.ERROR)
    for span in (run, call, tool):
        span.end(END)
    return encode_spans([run, call, tool]).resource_spans[0].scope_spans[0].spans


def comparable(span):
    """Attributes are a set, no status is the empty one, and the SDK omits the W3C flags."""
    span.attributes.sort(key=lambda pair: pair.key)
    span.status.SetInParent()
    span.flags &= ~0xFF
    for link in span.links:
        link.flags = 0
    return span


def test_our_spans_equal_the_sdks():
    ours = [comparable(span.raw) for span in translate(RUN)]
    assert ours == [comparable(span) for span in with_the_sdk()]
