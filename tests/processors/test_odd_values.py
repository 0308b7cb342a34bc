import pytest

from runtrace.contract.refusals import BadRecord
from tests.support.runs import CANARY, TIMES, a_run, a_span, translate


def test_unpaired_surrogates_are_replaced_and_their_lookalikes_are_not():
    [span] = translate(a_run(agentName="a\ud800b\udc00🤖\\ud800"))
    assert span.attributes["gen_ai.agent.name"] == "a\ufffdb\ufffd🤖\\ud800"


def test_an_end_before_the_start_becomes_the_start():
    early = {"endedAt": "2026-12-31T00:00:00Z"}
    for span in translate(a_run(spans=[a_span(**early)], **early)):
        assert span.raw.end_time_unix_nano == span.raw.start_time_unix_nano > 0


def test_long_text_is_cut_at_a_character():
    output = [{"kind": "run.output", "value": "a" + "🤖" * 100_000}]
    [span] = translate(a_run(agentName="🤖" * 9000, content=output), content=["run.output"])
    assert span.name == "invoke_agent " + "🤖" * (4096 - 13)
    assert span.attributes["output.value"] == "a" + "🤖" * (128 * 256 - 1)


def test_what_is_over_a_count_is_said_to_be_dropped():
    notes = [{"name": "tick", "timestamp": TIMES["endedAt"]}] * 1005
    tags = {f"t{number}": "x" for number in range(130)}
    [span] = translate(a_run(annotations=notes, tags=tags, links=[{"runId": "r"}] * 131))
    assert (len(span.events), span.raw.dropped_events_count) == (1000, 5)
    assert (len(span.links), span.raw.dropped_links_count) == (128, 3)
    assert span.raw.dropped_attributes_count == 2


def test_unknown_fields_are_ignored_and_unknown_kinds_are_plain_spans():
    spans = translate(a_run(kind="swarm", novel=1, spans=[a_span(kind="rerank", novel=[])]))
    assert [span.name for span in spans] == ["support", "search"]
    assert not any("gen_ai.operation.name" in span.attributes for span in spans)


def test_unreported_or_impossible_usage_is_absent():
    usage = {"inputTokens": -1, "outputTokens": 7.0, "cacheReadTokens": 2**64}
    _, odd, silent = translate(
        a_run(spans=[a_span(kind="model", usage=usage), a_span(kind="model")])
    )
    assert {k: v for k, v in odd.attributes.items() if "usage" in k} == {
        "gen_ai.usage.output_tokens": 7
    }
    assert (silent.name, [key for key in silent.attributes if "usage" in key]) == ("chat", [])


@pytest.mark.parametrize("status", ["completed", "failed", "cancelled", "paused"])
def test_only_failed_is_an_error(status):
    [span] = translate(a_run(status=status))
    assert span.raw.status.code == (2 if status == "failed" else 0)
    assert span.attributes.get("error.type") == ("_OTHER" if status == "failed" else None)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"status": CANARY}, "status"),
        ({"runId": ""}, "runId"),
        ({"startedAt": CANARY}, "startedAt"),
        ({"startedAt": "2027-01-02T09:00:00"}, "startedAt"),
        ({"startedAt": 1798880400000}, "startedAt"),
        ({"endedAt": "9999-01-01T00:00:00Z"}, "endedAt"),
        ({"spans": [a_span(), a_span(startedAt="1960-01-01T00:00:00Z")]}, "spans[1].startedAt"),
        ({"spans": [{"name": CANARY}]}, "spans[0].id"),
        ({"tags": {CANARY: [CANARY]}}, "tags[...]"),
    ],
)
def test_a_refusal_names_the_field_and_never_the_value(fields, path):
    with pytest.raises(BadRecord) as refusal:
        translate(a_run(**fields))
    assert refusal.value.path == path
    assert CANARY not in str(refusal.value)


def test_numbers_as_text_are_numbers_and_a_null_cost_is_absent():
    odd = a_span(attributes={"attempt": "2"}, cost={"amount": None, "currency": "USD"})
    _, span = translate(a_run(spans=[odd]))
    assert span.attributes["runtrace.tool.attempt"] == 2
    assert not any("cost" in key for key in span.attributes)
