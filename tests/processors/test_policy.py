import json

import pytest

from runtrace.contract.content import CONTENT_KINDS
from tests.support.runs import CANARY, TIMES, a_run, a_span, recorded, translate


def leaks(run, **gates):
    return any(CANARY.encode() in span.raw.SerializeToString() for span in translate(run, **gates))


def note(name, **attributes):
    return {"name": name, "timestamp": TIMES["endedAt"], "attributes": attributes}


def test_all_that_fevex_writes_besides_content_is_known_metadata():
    for run in recorded():
        for span in translate(run, content=CONTENT_KINDS):
            assert not span.raw.dropped_attributes_count
            assert not any(event.dropped_attributes_count for event in span.raw.events)


@pytest.mark.parametrize("value", [CANARY, [CANARY], {CANARY: 1}])
def test_an_unknown_attribute_passes_only_when_allowed(value):
    extra = {"query": value}
    for run in (
        a_run(attributes=extra),
        a_run(spans=[a_span(attributes=extra)]),
        a_run(spans=[a_span(kind="novel", attributes=extra)]),
        a_run(annotations=[note("novel", **extra)]),
    ):
        assert not leaks(run, content=CONTENT_KINDS)
        assert leaks(run, allowed=["query"])


def test_numbers_need_allowing_too_and_what_is_withheld_is_counted():
    [span] = translate(a_run(attributes={"salary": 90_000, "vip": True, "absent": None}))
    assert span.raw.dropped_attributes_count == 2
    [span] = translate(a_run(attributes={"salary": 90_000}), allowed=["salary"])
    assert span.attributes["runtrace.attribute.salary"] == 90_000


@pytest.mark.parametrize(
    "attributes", [{"step": CANARY}, {"risk": [CANARY]}, {"toolCallId": {"id": CANARY}}]
)
def test_a_known_key_does_not_carry_another_type(attributes):
    assert not leaks(a_run(spans=[a_span(attributes=attributes)]))


@pytest.mark.parametrize("reason", [f"Approve a refund for {CANARY}?", [CANARY], 7.5])
def test_a_pauses_reason_is_content_unless_it_is_like_a_code(reason):
    paused = a_run(annotations=[note("run.paused", reason=reason)])
    assert translate(paused, allowed=["reason"])[0].events == [("run.paused", {})]
    [(_, attributes)] = translate(paused, content=["pause.reason"])[0].events
    assert list(attributes) == ["runtrace.content.pause_reason"]


def test_reason_is_metadata_on_a_pause_and_content_on_a_handoff():
    assert leaks(a_run(annotations=[note("run.paused", reason=CANARY)]))
    handoff = a_run(annotations=[note("team.handoff.created", reason=CANARY)])
    assert not leaks(handoff, allowed=["reason"], content=["run.output"])
    assert leaks(handoff, content=["handoff.reason"])


@pytest.mark.parametrize("key", ["expectedOutput", "constraints"])
def test_allowing_an_attribute_does_not_open_the_content_gate(key):
    run = a_run(spans=[a_span(kind="step", attributes={key: CANARY})])
    assert not leaks(run, allowed=[key])
    assert leaks(run, content=[key])


def test_content_passes_by_kind_and_structures_become_json():
    items = [{"kind": "run.output", "value": {"a": [1, None]}}]
    items += [{"kind": kind, "value": CANARY} for kind in ("error.message", "novel")]
    [span] = translate(a_run(content=items), content=["run.output"])
    assert json.loads(span.attributes["output.value"]) == {"a": [1, None]}
    assert span.raw.dropped_attributes_count == 2


def test_issue_paths_keep_only_integers_and_identifiers():
    paths = [["shipments", 0, "id"], [], ["by_mail", "ann@example.com", "é", "ok\n", 1.5, True]]
    [span] = translate(a_run(kind="request", attributes={"issuePaths": paths}))
    expected = ["shipments.0.id", "", "by_mail.*.*.*.*.*"]
    assert span.attributes["runtrace.request.issue_paths"] == expected
