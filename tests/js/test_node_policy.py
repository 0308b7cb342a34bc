"""The spool holds only what the sidecar's policy would keep."""

import json
import random
import signal

import pytest

from runtrace.contract import metadata
from runtrace.contract.content import CONTENT_KINDS
from runtrace.contract.masking import MASK, masked
from tests.support.backend import Reply
from tests.support.otlp import attributes_of
from tests.support.runs import CANARY, ROOT, TIMES, a_run, a_span, recorded, translate
from tests.support.waiting import free_port, until

AT = TIMES["endedAt"]
PAUSE = {"name": "run.paused", "timestamp": AT}
SCREEN = f"""
import {{ Policy }} from '{ROOT}/js/dist/policy.js';
const policy = new Policy(input.terms);
say(input.runs.map((run) => policy.screen(run)).map((run, at) => run === input.runs[at] ? 0 : run));
"""


def spooled(root):
    return "".join(file.read_text() for file in root.glob("*/*.jsonl"))


def screened_by_node(start_node, runs, content=(), attributes=()):
    """0 for a run that was not copied."""
    terms = {"content": content, "attributes": attributes}
    return start_node(SCREEN, "", {"terms": terms, "runs": runs}).hear()


def odd_runs(count):
    rng = random.Random(1)
    values = [CANARY + " said so", "code", "7", 7, 7.5, -1, True, None, {CANARY: 1}, [[0, "a b"]]]
    values += [["stop", "length"], ["a b"]]
    values.append("é😀" * 3000)

    def value_for(key):
        return rng.choice(values[:2] if key == "reason" else values)

    def attributes(known):
        keys = [*known, "query", "allowed", "expectedOutput", "reason", "constructor", "__proto__"]
        return {key: value_for(key) for key in rng.sample(keys, 4)}

    def described(known):
        name = rng.choice([*metadata.ANNOTATIONS, "other"])
        known_there = metadata.ANNOTATIONS.get(name, {})
        return {
            "attributes": attributes(known),
            "annotations": [{"name": name, "timestamp": AT, "attributes": attributes(known_there)}],
            "content": [{"kind": kind, "value": 1} for kind in rng.sample([*CONTENT_KINDS], 2)],
            "withheld": rng.randrange(2),
        }

    def span():
        kind = rng.choice([*metadata.SPANS, "other"])
        return a_span(kind=kind, **described(metadata.ANY_SPAN | metadata.SPANS.get(kind, {})))

    return [a_run(spans=[span(), span()], **described(metadata.RUN)) for _ in range(count)]


@pytest.mark.parametrize(
    "terms",
    [([], []), (["run.input", "pause.reason"], ["allowed", "step", "reason", "expectedOutput"])],
)
def test_a_screened_run_is_exported_just_as_the_whole_one(terms, start_node):
    runs = odd_runs(150) + recorded("*content-on") + recorded("team-*")
    everything = ([*CONTENT_KINDS], ["query", "allowed", "reason", "constructor", "__proto__"])

    def exported(run, *policy):
        spans = translate(run, *policy)
        described = [each for span in spans for each in (span.raw, *span.raw.events)]
        return [(attributes_of(each), each.dropped_attributes_count) for each in described]

    for run, copy in zip(runs, screened_by_node(start_node, runs, *terms), strict=True):
        expected = exported(run, *terms)
        assert exported(copy or run, *terms) == expected
        assert exported(copy or run, *everything) == expected, "more was kept than the policy does"


def test_keys_are_masked_as_in_python(start_node):
    rng, tail = random.Random(1), "aB3" * 14
    words = ["Bearer ", "bearer ", "AuthoriZation: ", "BASIC ", "X-Api-Key=", "client_secret", '"']
    words += ["sk-", "sk_live_", "ghp_", "xoxb-", "AKIA" + "A" * 16, "AIza", f"eyJ{tail}.{tail}."]
    words += ["-----BEGIN RSA PRIVATE KEY-----", "password", "my_secret", tail, tail, " ", ":", "é"]

    def text():
        return "".join(rng.choices(words, k=rng.randrange(1, 5)))

    values = [{text(): rng.choice([text(), [text(), 1, None]])} for _ in range(2000)]
    content = [{"kind": "run.input", "value": values}]
    run = a_run(content=content, attributes={"allowed": values})
    [copy] = screened_by_node(start_node, [run], ["run.input"], ["allowed"])
    assert copy["content"][0]["value"] == copy["attributes"]["allowed"] == masked(values)
    assert str(masked(values)).count(MASK) > 300


def test_a_usual_run_is_not_copied(start_node):
    runs = recorded("agent-[tmpl]*") + recorded("legacy-tools") + recorded("workflow-parallel")
    assert screened_by_node(start_node, runs) == [0] * len(runs)


def test_before_any_answer_only_metadata_is_spooled(root, start_node):
    odd = [
        a_run(prompt=CANARY, spans=[a_span(input=CANARY, durationMs=CANARY)], traceId=CANARY),
        a_run(usage={"raw": CANARY, "inputTokens": CANARY}, model={"prompt": CANARY}),
        a_run(sessionId={"text": CANARY}, tags={"a": [CANARY]}, links=[{"why": CANARY}, CANARY]),
        a_run(attributes={"stepCount": CANARY, CANARY: None}, annotations=[{"text": CANARY}]),
        a_run(annotations=[PAUSE | {"attributes": {"reason": f"ask {CANARY}"}}]),
        a_run(attributes=[CANARY], status=CANARY, endedAt=CANARY, **{CANARY: 1}),
    ]
    runs = odd + recorded("*content-on") + recorded("team-free-text")
    source = f"""
        const plugin = createPlugin({{ content: true }});
        input.forEach(plugin.export);
        class Disguised {{ toJSON() {{ return {{ secret: '{CANARY}' }}; }} }}
        plugin.export(aRun({{ attributes: new Disguised(), usage: new Disguised() }}));
        plugin.export(aRun({{ startedAt: new Date(86_400_000) }}));
        die();
    """
    start_node(source, f"127.0.0.1:{free_port()}", runs).end(-signal.SIGKILL)
    assert spooled(root).count('"runId"') == len(runs) + 2
    assert "1970-01-02T00:00:00.000Z" in spooled(root)
    assert CANARY not in spooled(root)


def test_the_rest_waits_in_memory_and_then_the_policy_decides(
    root, start_node, new_sidecar, backend
):
    flags = ("--content", "run.output,pause.reason", "--allow-attribute", "team")
    sidecar = new_sidecar(*flags, backend=backend, start=False)
    source = f"""
        const plugin = createPlugin({{ content: ['run.input', 'run.output'] }});
        const work = (name, query) => plugin.export(aRun({{
          agentName: name,
          attributes: {{ team: `${{name}} team`, query }},
          annotations: [input],
          content: [{{ kind: 'run.output', value: `${{name}} output` }},
                    {{ kind: 'run.input', value: '{CANARY}' }}],
        }}));
        work('early', '{CANARY}');
        say(await plugin.flush({{ timeoutMs: 0 }}));
        say(await plugin.flush({{ timeoutMs: 30_000 }}));
        work('huge', 'x'.repeat(2 ** 25));
        say(await plugin.flush({{ timeoutMs: 30_000 }}));
        work('late', '{CANARY}');
        process.exit();
    """
    host = start_node(source, sidecar.url, PAUSE | {"attributes": {"reason": f"ask {CANARY}"}})
    assert host.hear() is False
    assert "early" in spooled(root)
    assert not any(text in spooled(root) for text in (CANARY, "early team", "early output"))
    sidecar.start()
    assert (host.hear(), host.hear()) == (True, True)
    host.end()
    until(lambda: sidecar.metrics()("traces_received_total") == 3)
    sidecar.drained()
    assert [
        (span.attributes["output.value"], span.raw.dropped_attributes_count)
        for span in backend.spans()
    ] == [(f"{name} output", 2) for name in ("early", "huge", "late")]
    assert all(f"{name} team".encode() in b"".join(backend.accepted) for name in ("early", "late"))
    assert CANARY.encode() not in b"".join(backend.accepted)


@pytest.mark.parametrize("redact", [[], ["email"]])
def test_content_that_the_sidecar_would_redact_stays_off_the_spool(
    redact, root, start_node, stand_in
):
    policy = {"content": ["run.output"], "attributes": [], "redact": redact}
    stand_in.behaviour = lambda body: Reply(
        body=json.dumps({"rejected": [], "policy": policy}).encode()
    )
    source = """
        const plugin = createPlugin({ content: true });
        plugin.export(aRun());
        await plugin.flush();
        plugin.export(input);
        say('spooled');
        fs.readSync(0, Buffer.alloc(1));
        await plugin.flush();
    """
    run = a_run(content=[{"kind": "run.output", "value": CANARY}], attributes={"query": "secret"})
    host = start_node(source, stand_in.url, run)
    host.hear()
    assert run["runId"] in spooled(root)
    assert (CANARY in spooled(root), "secret" in spooled(root)) == (not redact, False)
    host.tell()
    host.end()
    assert CANARY.encode() in b"".join(stand_in.bodies)
