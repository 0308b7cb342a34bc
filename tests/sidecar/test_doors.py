import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from runtrace.contract.addresses import EXPORT_METHOD, SERVICE
from runtrace.contract.limits import MAX_REQUEST_BYTES
from runtrace.v1 import runtrace_pb2 as pb
from tests.support.protobuf import as_protobuf
from tests.support.runs import CANARY, a_run, a_span, recorded, some_runs
from tests.support.sidecar import peak_memory

NDJSON = {"content-type": "application/x-ndjson"}


def export(sidecar, request):
    with grpc.insecure_channel(sidecar.grpc) as channel:
        return pb.ExportResponse.FromString(channel.unary_unary(EXPORT_METHOD)(request, timeout=30))


def envelope(*runs, **fields):
    encoded = [r if isinstance(r, bytes) else as_protobuf(r) for r in runs]
    return pb.ExportEnvelope(runs=encoded, **fields).SerializeToString()


def nested(depth):
    return "[" * depth + "]" * depth


def test_each_form_of_json_body(stack):
    one, *others = some_runs(7)
    lines = "\r\n\r\n".join(json.dumps(run) for run in others[2:4])
    zipped = gzip.compress(b"\xef\xbb\xbf" + json.dumps(others[4:]).encode())
    answers = [
        stack.sidecar.send(body, service=stack.service, headers=headers)
        for body, headers in (
            (one, {}),
            (others[:2], {}),
            (lines, NDJSON),
            (zipped, {"content-encoding": "gzip"}),
        )
    ]
    assert answers == [{"accepted": n, "duplicates": 0, "rejected": []} for n in (1, 2, 2, 2)]
    assert len(stack.spans()) == 7


def test_the_typed_request_is_what_the_door_reads(stack):
    run = pb.RunTrace(run_id=stack.service, name="a", started_at=1, ended_at=2, status=1)
    request = pb.ExportRequest(runs=[run], service=stack.service)
    assert export(stack.sidecar, request.SerializeToString()).accepted == 1
    assert [span.name for span in stack.spans()] == ["invoke_agent a"]


def test_a_bad_json_record_costs_only_itself(stack):
    deep = json.dumps(a_run(attributes={"x": "DEEP"})).replace('"DEEP"', nested(100_000))
    lines = [a_run(), a_run(runId="bad", status=CANARY), "{" + CANARY, deep, "7", a_run()]
    body = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    body = body.encode() + b"\n" + json.dumps(a_run(agentName="?")).encode().replace(b"?", b"\xff")
    answer = stack.sidecar.send(body, headers=NDJSON, service=stack.service)
    assert answer["accepted"] == len(stack.spans()) == 2
    assert [each["index"] for each in answer["rejected"]] == [1, 2, 3, 4, 6]
    assert answer["rejected"][0]["runId"] == "bad"
    assert answer["rejected"][0]["issues"][0]["path"] == "status"
    assert CANARY not in json.dumps(answer)


def test_a_bad_protobuf_record_costs_only_itself(stack):
    not_utf8 = pb.RunTrace(run_id="?", status=1).SerializeToString().replace(b"?", b"\xff")
    no_times = pb.RunTrace(run_id="r", status=1).SerializeToString()
    request = envelope(a_run(), not_utf8, b"", no_times, a_run(), service=stack.service)
    answer = export(stack.sidecar, request)
    assert answer.accepted == len(stack.spans()) == 2
    paths = [(each.index, each.issues[0].path) for each in answer.rejected]
    assert paths == [(1, ""), (2, "runId"), (3, "startedAt")]


def test_duplicates_conflicts_and_resent_rejections_count_once(sidecar):
    run = a_run()
    batch = [run, run, run | {"status": "failed"}, {}]
    first, again = (sidecar.send(batch, headers={"idempotency-key": "b"}) for _ in range(2))
    assert (first["accepted"], first["duplicates"]) == (1, 1)
    assert (again["accepted"], again["duplicates"]) == (0, 2)
    assert [each["reason"] for each in again["rejected"]] == ["conflict", "invalid"]
    sidecar.kill()
    sidecar.start().send(batch, headers={"idempotency-key": "b"})
    metrics = sidecar.drained()
    assert metrics.losses() == {("failed", "sidecar", why): 1 for why in ("conflict", "invalid")}
    assert metrics("traces_received_total") == 3


def test_concurrent_copies_of_a_run_are_taken_once(stack):
    runs = some_runs(50)
    with ThreadPoolExecutor(8) as pool:
        answers = list(
            pool.map(lambda _: stack.sidecar.send(runs, service=stack.service), range(16))
        )
    assert sum(answer["accepted"] for answer in answers) == len(stack.spans()) == 50


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"", {}),
        (f'[{{"a": {CANARY}', {}),
        (nested(100_000), {}),
        (b"[]", {"content-encoding": "gzip"}),
        (gzip.compress(b"[]", mtime=0)[:-6], {"content-encoding": "gzip"}),
        (b"[]", {"content-encoding": "br"}),
        (b"[]", {"runtrace-report": "{"}),
    ],
    ids=range(7),
)
def test_a_body_that_does_not_parse_gets_400(stack, body, headers):
    response = stack.sidecar.post(body, headers=headers)
    assert response.status_code == 400
    assert CANARY not in response.json()["error"]


def test_what_is_within_the_limits_is_taken_by_both_doors(stack):
    deep = json.loads(nested(256))
    for runs in (some_runs(10_000), [a_run(attributes={"x": deep, "y": ["y" * 100_000] * 300})]):
        assert stack.sidecar.send(runs)["accepted"] == len(runs)
        assert export(stack.sidecar, envelope(*runs)).duplicates == len(runs)


def test_what_is_past_a_limit_is_refused_in_bounded_memory(new_sidecar):
    sidecar = new_sidecar()
    bomb = gzip.compress(bytes(2**24)) * 64
    endless = (bytes(2**20) for _ in range(40))
    for body, headers in (
        (bytes(MAX_REQUEST_BYTES + 1), {}),
        (endless, {}),
        (bomb, {"content-encoding": "gzip"}),
        (b"{}\n" * 5_000_000, NDJSON),
        (b"[" + b"0," * 15_000_000 + b"0]", {}),
    ):
        assert sidecar.post(body, headers=headers).status_code == 413
    for request in (envelope(bytes(MAX_REQUEST_BYTES)), b"\x0a\x00" * 15_000_000):
        with pytest.raises(grpc.RpcError) as refusal:
            export(sidecar, request)
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    empty_spans = b"\x42\x00" * 15_000_000
    [rejection] = export(sidecar, envelope(as_protobuf(a_run()) + empty_spans)).rejected
    assert rejection.reason == "too_large"
    assert peak_memory(sidecar.process) < 300 * 2**20


def test_a_run_past_its_own_limits_is_rejected_alone(new_sidecar):
    sidecar = new_sidecar("--max-disk", "8MiB")
    swollen = a_run(sessionId="🤖" * 256, spans=[a_span()] * 2000)
    answer = sidecar.send([swollen, a_run(runId="x" * 5000), a_run(spans=[a_span(id="")]), a_run()])
    assert answer["accepted"] == 1
    assert [each["reason"] for each in answer["rejected"]] == ["too_large", "too_large", "invalid"]


def test_grpc_health_and_reflection(stack):
    with grpc.insecure_channel(stack.sidecar.grpc) as channel:
        for service in ("", SERVICE):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == answer.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in reflected.get_services()
        assert reflected.FindFileContainingSymbol(SERVICE).service[0].method[0].name == "Export"


SAMPLES = recorded("*content-on") + recorded("team-free-text") + recorded("compaction")
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.just(CANARY)
    | st.text(st.characters()) | st.sampled_from(["\ud800", "0001-01-01T00:00:00+23:59"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just(CANARY), inner),
    max_leaves=4,
)  # fmt: skip


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def mutated_runs(draw):
    run = json.loads(json.dumps(draw(st.sampled_from(SAMPLES))))
    run |= {"tags": {"a": "b"}, "links": [{"runId": "r"}], "cost": {"amount": 1}, "code": "c"}
    for _ in range(draw(st.integers(1, 4))):
        holder, key = draw(st.sampled_from(list(places(run))))
        same_type = {str: st.text(), int: st.integers()}.get(type(holder[key]), json_values)
        holder[key] = draw(same_type | json_values)
    return run


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


def test_mutated_records_and_bytes_never_crash_a_door_or_come_back(new_sidecar, new_plugin):
    sidecar = new_sidecar("--content", "all", "--allow-attribute", CANARY)
    plugin = new_plugin(sidecar.grpc, content=True)
    sample = SAMPLES[0]

    @settings(max_examples=250)
    @given(mutated_runs(), damaged(json.dumps([sample]).encode()), damaged(envelope(sample)))
    def check(run, json_bytes, protobuf_bytes):
        run["runId"] = a_run()["runId"]
        plugin.export(run | {"runId": a_run()["runId"]})
        responses = [sidecar.post([run]), sidecar.post(json_bytes)]
        for response in responses:
            assert response.status_code in (200, 400)
            assert CANARY not in response.text
        if responses[0].json().get("accepted"):
            sidecar.get(f"/v1/runs/{run['runId']}")
        try:
            issues = [each.issues for each in export(sidecar, protobuf_bytes).rejected]
        except grpc.RpcError as error:
            issues = [error.code(), error.details()]
            assert issues[0] == grpc.StatusCode.INVALID_ARGUMENT
        assert CANARY not in str(issues)

    check()
    plugin.flush()
    assert CANARY not in str(plugin.stats().failures) + sidecar.log
    assert sidecar.metrics()("traces_exported_total") > 100


def test_small_bodies_that_unzip_to_large_ones_do_not_pile_up(new_sidecar):
    sidecar = new_sidecar()
    content = [{"kind": "run.output", "value": "🤖" + "\\" * 4_000_000}]
    bodies = [gzip.compress(json.dumps(a_run(content=content)).encode()) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(
            pool.map(lambda body: sidecar.send(body, headers={"content-encoding": "gzip"}), bodies)
        )
    assert peak_memory(sidecar.process) < 200 * 2**20


def test_the_protobuf_and_json_forms_of_the_recordings_give_the_same_spans(
    new_sidecar, new_backend
):
    backends = [new_backend(), new_backend()]
    by_json, by_grpc = (new_sidecar("--content", "all", backend=each) for each in backends)
    by_json.send(recorded())
    assert export(by_grpc, envelope(*recorded())).accepted == len(recorded())
    by_json.drained(), by_grpc.drained()
    seen = [{s.id: (s.parent, s.name, s.attributes, s.events) for s in b.spans()} for b in backends]
    assert seen[0] == seen[1]
