"""Masking, on both sides and before any disk; and what a host says of itself."""

import json
from contextlib import suppress

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from runtrace.contract.codes import code_of
from runtrace.contract.masking import masked, redactor
from tests.support.otlp import attributes_of, named
from tests.support.runs import CANARY, a_run
from tests.support.sidecar import runtrace
from tests.support.waiting import web

SECRET = "a1B2" * 9
KEY, EMAIL = f"sk-ant-{SECRET}", "ann.lee+x@mail.example.org"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (f"use {KEY}.", "use [REDACTED]."),
        (f"Authorization: Bearer {SECRET}==", "Authorization: Bearer [REDACTED]"),
        ("authorization: Basic dXNlcjpw", "authorization: Basic [REDACTED]"),
        ("send bearer abc.def123 now", "send bearer [REDACTED] now"),
        (f"/v1?api_key={SECRET}&q=1", "/v1?api_key=[REDACTED]&q=1"),
        (f"ghp_{SECRET} AKIA{'A' * 16} eyJ{SECRET}.{SECRET}.x", "[REDACTED] [REDACTED] [REDACTED]"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----", "[REDACTED]"),
        (
            {"db_password": "x", KEY: [KEY]},
            {"db_password": "[REDACTED]", "[REDACTED]": ["[REDACTED]"]},
        ),
        ("the bearer instruments of a risk-assessment-questionnaire", None),
        ({"max_tokens": "5", "n": 1}, None),
    ],
)
def test_keys_and_tokens_are_masked_and_nothing_else(given, kept):
    assert masked(given) == (kept or given)


@pytest.mark.parametrize(
    "unit", ["a", "a.", "a@", "eyJ", "eyJ-", "Bearer ", "-----BEGIN PRIVATE KEY-----"]
)
def test_a_megabyte_that_nearly_matches_is_masked_within_the_tests_timeout(unit):
    assert masked(unit * (2**20 // len(unit)), redactor(["email"]))


def test_masking_everything_keeps_a_conversations_shape():
    said = [{"role": "user", "parts": [{"type": "text", "content": "hi"}]}]
    assert masked(said, lambda _: "*") == [
        {"role": "user", "parts": [{"type": "text", "content": "*"}]}
    ]


def test_the_sidecars_patterns_apply_before_its_journal_and_the_spool(
    new_sidecar, backend, new_plugin, tmp_path
):
    flags = ["--content", "all", "--redact", "email", "--redact", r"\d{3,4}-\d{4}"]
    sidecar = new_sidecar(
        *flags, "--allow-attribute", "to", "--spool-dir", "false", backend=backend
    )
    said = f"{EMAIL} 555-1234 {KEY} hello"
    body = json.dumps(a_run(content=[{"kind": "run.output", "value": said}]))
    answer = web.post(f"{sidecar.url}/v1/runs", content=body, params={"spool": ""}).json()
    assert answer["policy"]["redact"] == ["email", r"\d{3,4}-\d{4}"]
    plugin = new_plugin(sidecar.grpc, content=True, spool_dir=tmp_path / "spool")

    def record():
        with plugin.run("a") as run:
            run.content("run.output", said), run.set(to=EMAIL)

    record()
    assert plugin.flush()
    outputs = {span.attributes["output.value"] for span in backend.spans(2)}
    assert outputs == {"[REDACTED] [REDACTED] [REDACTED] hello"}
    written = sidecar.everything_written()
    sidecar.kill()
    record()
    spooled = b"".join(file.read_bytes() for file in (tmp_path / "spool").rglob("*.pb"))
    assert b"[REDACTED] hello" in spooled
    assert not any(each.encode() in spooled + written for each in (EMAIL, "555-1234", KEY))


def test_the_hosts_own_function_sees_all_content_and_fails_closed(new_sidecar, backend, new_plugin):
    def redact(text):
        return {"boom": None}[""] if text == "boom" else text.replace(CANARY, "***")

    sidecar = new_sidecar("--content", "all", backend=backend)
    plugin = new_plugin(sidecar.grpc, content=True, redact=redact, errors=1)
    with suppress(KeyError), plugin.run("a") as run:
        run.content("run.input", {"q": [CANARY, "boom"]})
        run.set(constraints=CANARY)
        raise KeyError(CANARY)
    plugin.export(a_run(content=[{"kind": "run.output", "value": CANARY}]))
    assert plugin.flush()
    run = named(backend.spans(2), "invoke_agent a")
    assert json.loads(run.attributes["input.value"]) == {"q": ["***", "[REDACTED]"]}
    assert run.raw.status.message == "'***'"
    assert CANARY.encode() not in b"".join(backend.accepted)


@pytest.mark.parametrize("pattern", ["(", "x*"])
def test_a_bad_pattern_is_refused_by_name(pattern):
    result = runtrace("serve", "--redact", pattern)
    assert (result.returncode != 0, "--redact" in result.stderr) == (True, True)


def test_a_hosts_version_and_environment_are_its_resource(
    sidecar, backend, new_plugin, monkeypatch
):
    given = "service.name=shop,service.version=1%2B2,deployment.environment.name=prod"
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", given)
    for plugin in (new_plugin(sidecar.grpc), new_plugin(sidecar.grpc, version="3")):
        plugin.run("a").end()
        assert plugin.flush()
    backend.spans(2)
    requests = map(ExportTraceServiceRequest.FromString, backend.accepted)
    resources = [attributes_of(each.resource) for one in requests for each in one.resource_spans]
    shared = {"service.name": "shop", "deployment.environment.name": "prod"}
    assert resources == [shared | {"service.version": version} for version in ("1+2", "3")]


def test_only_a_providers_words_make_an_overflow():
    refusal = RuntimeError("the prompt is too long")
    assert code_of(refusal) == "RuntimeError"
    refusal.status_code = 400
    wrapped = KeyError()
    wrapped.__cause__ = refusal
    assert code_of(wrapped) == "ContextWindowExceeded"
