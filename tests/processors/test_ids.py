import pytest

from runtrace.contract import ids
from tests.support.otlp import named, outline
from tests.support.runs import a_run, a_span, translate

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_vectors():
    """Changing any of these splits the trees that are in flight."""
    assert ids.trace_id("run-1").hex() == "4e65d3fbe8ad6535681b021b30785b12"
    assert ids.run_span_id("run-1").hex() == "6e17b16cdae889fe"
    assert ids.slot_span_id("run-1").hex() == "9c416424461d501a"
    assert ids.span_id("run-1", "é🤖").hex() == "bf84f04cf3bd1f13"


def test_parts_cannot_run_into_each_other():
    assert ids.span_id("ab", "c") != ids.span_id("a", "bc")


def test_trace_id_comes_from_root_then_parent_then_own_id():
    def trace(**fields):
        return translate(a_run(runId="own", **fields))[0].trace

    assert trace(rootRunId="root", parentRunId="parent") == ids.trace_id("root").hex()
    assert trace(parentRunId="parent") == ids.trace_id("parent").hex()
    assert trace() == ids.trace_id("own").hex()


def test_each_way_of_naming_a_parent():
    steps = [a_span(id="a", name="plain"), a_span(name="slot", attributes={"childRunId": "c"})]
    spans = translate(a_run(runId="p", agentName="parent", spans=steps))
    spans += translate(a_run(agentName="under-run", parentRunId="p", parentSpanId="p"))
    spans += translate(a_run(agentName="under-span", parentRunId="p", parentSpanId="a"))
    spans += translate(a_run(agentName="under-slot", parentRunId="p", runId="c"))
    assert outline(spans) == [
        "invoke_agent parent",
        "  execute_tool plain",
        "    invoke_agent under-span",
        "  execute_tool slot",
        "    invoke_agent under-slot",
        "  invoke_agent under-run",
    ]


def test_the_last_span_to_end_takes_the_slot_and_keeps_its_own_children():
    child = {"childRunId": "c"}
    late = a_span(id="late", name="late", attributes=child, endedAt="2027-01-02T09:00:09Z")
    inner = a_span(name="inner", parentId="late")
    spans = translate(a_run(spans=[late, a_span(name="early", attributes=child), inner]))
    assert named(spans, "execute_tool late").id == ids.slot_span_id("c").hex()
    assert named(spans, "execute_tool inner").parent == ids.slot_span_id("c").hex()
    assert len({span.id for span in spans}) == 4


def test_twins_and_unknown_or_own_parents_stay_under_the_run():
    odd = [a_span(id="x"), a_span(id="x"), a_span(parentId="?"), a_span(id="me", parentId="me")]
    run, *spans = translate(a_run(spans=odd))
    assert len({span.id for span in spans}) == 4
    assert {span.parent for span in spans} == {run.id}


def test_a_sampled_traceparent_is_the_remote_parent():
    run, span = translate(a_run(traceparent=f"00-{TRACE}-{SPAN}-03", spans=[a_span()]))
    assert (run.trace, run.parent, run.raw.flags) == (TRACE, SPAN, 0x303)
    assert (span.trace, span.raw.flags) == (TRACE, 0x103)


def test_an_unsampled_traceparent_is_a_link():
    [run] = translate(a_run(runId="r", traceparent=f"00-{TRACE}-{SPAN}-00"))
    assert (run.trace, run.parent, run.raw.flags) == (ids.trace_id("r").hex(), "", 0x101)
    assert run.links == [(TRACE, SPAN)]


@pytest.mark.parametrize(
    "header",
    [
        "nonsense",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-extra",
        f"00-{TRACE.upper()}-{SPAN}-01",
    ],
)
def test_an_invalid_traceparent_is_ignored(header):
    [run] = translate(a_run(runId="r", traceparent=header))
    assert (run.trace, run.parent, run.links) == (ids.trace_id("r").hex(), "", [])
