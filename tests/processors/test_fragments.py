"""The hand-encoded fields equal the protobuf library's encoding."""

from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, TracesData

from runtrace.contract.framing import cut_within
from runtrace_sidecar.otlp import fragments
from runtrace_sidecar.otlp.fragments import EVENT_ATTRIBUTE, SPAN_ATTRIBUTE
from runtrace_sidecar.spans import TypedSpan

keys = st.text(min_size=1, max_size=200)
texts = st.text() | st.builds(lambda c, n: c * n, st.sampled_from("aé🤖"), st.integers(0, 20_000))
times = st.integers(1, 2**63 - 1)
counts = st.integers(0, 63).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits - 1))
span_ids = st.binary(min_size=8, max_size=8)


@given(keys, texts, st.integers(1, 30_000))
def test_text_attribute(key, text, limit):
    pair = {"key": key, "value": {"string_value": text[:limit]}}
    for tag, message in ((SPAN_ATTRIBUTE, Span), (EVENT_ATTRIBUTE, Span.Event)):
        expected = message(attributes=[pair]).SerializeToString()
        assert fragments.text_attribute(tag, key, limit)(text) == expected


@given(keys, counts)
def test_int_attribute(key, number):
    expected = Span(attributes=[{"key": key, "value": {"int_value": number}}]).SerializeToString()
    assert fragments.int_attribute(SPAN_ATTRIBUTE, key)(number) == expected


@given(keys, st.floats(allow_nan=False))
def test_float_attribute(key, number):
    expected = Span(
        attributes=[{"key": key, "value": {"double_value": number}}]
    ).SerializeToString()
    assert fragments.float_attribute(SPAN_ATTRIBUTE, key)(number) == expected


@given(times, keys)
def test_event(time, name):
    rest = Span.Event(dropped_attributes_count=3).SerializeToString()
    event = {"time_unix_nano": time, "name": name, "dropped_attributes_count": 3}
    assert fragments.event(time, name, rest) == Span(events=[event]).SerializeToString()


@given(
    st.binary(min_size=16, max_size=16),
    st.lists(st.tuples(span_ids, span_ids | st.just(b""), times, times, texts), min_size=1),
    st.integers(0, 50_000),
)
def test_spans_their_envelope_and_cutting_them(trace, rows, limit):
    shared = Span(flags=1).SerializeToString()
    typed = [TypedSpan(*row[:4], "completed", None, None, None) for row in rows]
    bodies = [Span(status={"message": row[4]}).SerializeToString() for row in rows]
    names = ("span_id", "parent_span_id", "start_time_unix_nano", "end_time_unix_nano")
    spans = [
        Span(
            trace_id=trace,
            status={"message": row[4]},
            flags=1,
            **dict(zip(names, row, strict=False)),
        )
        for row in rows
    ]
    encoded = fragments.spans(trace, typed, bodies, shared)
    assert encoded == ScopeSpans(spans=spans).SerializeToString()

    scoped = ScopeSpans(scope={"name": "s"}, spans=spans)
    whole = TracesData(
        resource_spans=[{"resource": {"attributes": [{"key": "k"}]}, "scope_spans": [scoped]}]
    )
    parts = (whole.resource_spans[0].resource.SerializeToString(), scoped.scope.SerializeToString())
    assert fragments.request([(*parts, encoded)]) == whole.SerializeToString()

    ends = [ScopeSpans(spans=spans[: count + 1]).ByteSize() for count in range(len(spans))]
    assert cut_within(encoded, 0, limit) == max(e for e in ends if e <= limit or e == ends[0])
