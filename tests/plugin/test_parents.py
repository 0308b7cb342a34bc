import pytest

from runtrace.recorder.lineage import NO_LABELS, Place
from runtrace.recorder.parents import Parentage, choose_parent
from tests.support.otlp import named

HEADER, AMBIENT, EARLIER = (f"00-{digit * 32}-{digit * 16}-01" for digit in "123")
GIVEN = Place("given", ".1", "given", "", NO_LABELS)
PAUSED = Place("paused", "paused", "top", EARLIER, NO_LABELS)
ENCLOSING = Place("enclosing", ".2", "enclosing", "", NO_LABELS)
RESUMED_TOP = Place("resumed", ".3", "top", EARLIER, NO_LABELS)
WEAKER = {"enclosing": ENCLOSING, "ambient": AMBIENT}


@pytest.mark.parametrize(
    ("candidates", "parent", "continued"),
    [
        ({}, None, ""),
        ({"ambient": AMBIENT}, None, AMBIENT),
        (WEAKER, ENCLOSING, ""),
        (WEAKER | {"traceparent": HEADER}, None, HEADER),
        (WEAKER | {"traceparent": "nonsense"}, ENCLOSING, ""),
        ({"traceparent": "nonsense", "ambient": AMBIENT}, None, AMBIENT),
        (WEAKER | {"resumes": PAUSED}, PAUSED, EARLIER),
        (WEAKER | {"resumes": PAUSED, "traceparent": HEADER}, PAUSED, EARLIER),
        ({"resumes": PAUSED, "enclosing": RESUMED_TOP}, RESUMED_TOP, EARLIER),
        ({"resumes": PAUSED, "enclosing": RESUMED_TOP, "traceparent": HEADER}, PAUSED, EARLIER),
        (WEAKER | {"given": GIVEN, "resumes": PAUSED, "traceparent": HEADER}, GIVEN, ""),
    ],
)
def test_the_choice_of_a_parent(candidates, parent, continued):
    assert choose_parent(**candidates) == Parentage(parent, continued)


def test_a_run_moves_only_until_its_place_is_handed_out(stack):
    first, free, known = (stack.plugin.run(name) for name in ("first", "free", "known"))
    promised = known.trace_id
    for run in (free, known):
        run.move(first.place())
        run.end()
    first.end()
    spans = stack.spans()
    assert named(spans, "invoke_agent free").parent == named(spans, "invoke_agent first").id
    assert named(spans, "invoke_agent known").trace == promised


def test_work_can_be_recorded_after_the_fact_but_not_changed_once_ended(stack):
    run = stack.plugin.recorder.observed_run("a", "agent", started_at=1000)
    tool = run.tool("guess", started_at=2000)
    tool.update(name="search", call_id="c1", error=KeyError())
    tool.end(ended_at=3000)
    tool.update(name="other", status="completed")
    run.end(ended_at=4000)
    seen = [
        (span.name, span.code, span.raw.start_time_unix_nano, span.raw.end_time_unix_nano)
        for span in stack.spans()
    ]
    assert seen == [
        ("invoke_agent a", None, 1000, 4000),
        ("execute_tool search", "KeyError", 2000, 3000),
    ]
