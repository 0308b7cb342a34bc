"""No input takes the sidecar past its stated memory, and no client shuts the others out."""

import gzip
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from h2.connection import H2Connection

from runtrace.contract.addresses import EXPORT_METHOD
from runtrace.contract.limits import MAX_VALUES
from runtrace.v1 import runtrace_pb2 as pb
from runtrace_sidecar.otlp.fragments import field
from tests.support.backend import Reply
from tests.support.programs import program
from tests.support.runs import TIMES, a_run
from tests.support.sidecar import peak_memory
from tests.support.waiting import web

MIB = 2**20
MAX_MEMORY = 400 * MIB
NEARLY = MAX_VALUES - 1000
ALL_OPEN = ("--content", "all", "--allow-attribute", "x")
GZIP = {"content-encoding": "gzip"}


def json_run(name, value):
    return json.dumps(a_run()).encode()[:-1] + b',"%s":%s}' % (name.encode(), value)


def listed(item, count):
    return b"[" + b",".join([item] * count) + b"]"


def in_attribute(value):
    return json_run("attributes", b'{"x":%s}' % value)


def protobuf_request(rest, run_id="r"):
    run = pb.RunTrace(run_id=run_id, name="a", started_at=1, ended_at=2, status=1)
    return pb.ExportEnvelope(runs=[run.SerializeToString() + rest]).SerializeToString()


def detail(content):
    return field(b"\x92\x01", content)


def export(sidecar, request, **options):
    """The reasons of its rejections, or its status."""
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(sidecar.grpc, own_connection) as channel:
        try:
            answer = channel.unary_unary(EXPORT_METHOD)(request, timeout=90, **options)
        except grpc.RpcError as error:
            return error.code().name
    return [each.reason for each in pb.ExportResponse.FromString(answer).rejected]


def post(sidecar, body):
    response = sidecar.post(gzip.compress(body, 1), headers=GZIP, timeout=90)
    if response.status_code != 200:
        return response.status_code
    return [each["reason"] for each in response.json()["rejected"]]


def long_run(spans):
    span = json.dumps({"id": "%d", "kind": "model", "status": "completed"} | TIMES).encode()
    return json_run("spans", b"[%s]" % b",".join(span % number for number in range(spans)))


def test_too_many_values_are_refused_before_they_are_decoded(new_sidecar):
    sidecar = new_sidecar()
    empty_objects = in_attribute(listed(b"{}", 10_000_000))
    assert post(sidecar, empty_objects) == ["too_large"]
    assert post(sidecar, b"[%s]" % empty_objects) == 413
    assert export(sidecar, protobuf_request(detail(b"\x12\x00" * 15_000_000))) == ["too_large"]
    assert export(sidecar, field(b"\x22", b"\x4a\x00" * 15_000_000)) == "INVALID_ARGUMENT"
    # Text is one value, whatever is in it.
    assert post(sidecar, in_attribute(b'"%s"' % (b'\\"{[,:\\\\' * 3_000_000))) == []
    assert peak_memory(sidecar.process) < 300 * MIB


@pytest.mark.backends
@pytest.mark.timeout(300)
def test_the_costliest_requests_that_are_allowed_all_at_once(new_sidecar, backend):
    backend.behaviour = lambda body: Reply()
    sidecar = new_sidecar(*ALL_OPEN, backend=backend)
    note = json.dumps({"name": "", "timestamp": TIMES["endedAt"]}).encode()
    bodies = [
        in_attribute(listed(b'{"id":"xy"}', NEARLY // 3)),
        in_attribute(listed('"🤖🤖"'.encode(), NEARLY)),
        json_run("tags", b"{%s}" % b",".join(b'"%d":"xy"' % n for n in range(NEARLY // 2))),
        json_run("annotations", listed(note, NEARLY // 4)),
        in_attribute('"🤖\\n%s"'.encode() % (b"x" * 31 * MIB)),
        session := long_run(200_000)[:-1] + b',"sessionId":"%s"}' % (b"s" * 100),
    ]
    wide = pb.Value(text="🤖" + "x" * 31 * MIB)
    call = pb.Span(
        id="1", kind="model", started_at=1, ended_at=2, status=1, usage={"input_tokens": 999}
    )
    parts = [
        detail(b"\x12\x00" * (NEARLY // 2)),
        detail(pb.Detail(attributes={"x": wide}).SerializeToString()),
        pb.RunTrace(spans=[call]).SerializeToString() * 200_000,
    ]
    requests = [protobuf_request(part, str(number)) for number, part in enumerate(parts)]
    for body in bodies:
        assert post(sidecar, body) == []
    for request in requests:
        assert export(sidecar, request) == []

    tree = f"{sidecar.url}/v1/runs/{json.loads(session)['runId']}"
    with ThreadPoolExecutor(32) as pool:
        answers = [pool.submit(post, sidecar, body) for body in bodies]
        answers += [pool.submit(export, sidecar, request) for request in requests * 5]
        reads = [pool.submit(web.get, url, timeout=90) for url in (tree, f"{tree}?format=otlp") * 2]
    assert all(each.result() in ([], 503, "UNAVAILABLE") for each in answers)
    assert [each.result().status_code for each in reads] == [200] * 4
    assert peak_memory(sidecar.process) < MAX_MEMORY


def test_large_and_compressed_uploads_over_grpc_wait_their_turn(new_sidecar):
    sidecar = new_sidecar()
    text = pb.Detail(attributes={"x": pb.Value(text="x" * 30 * MIB)}).SerializeToString()
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(export, [sidecar] * 16, [protobuf_request(detail(text))] * 16))
    assert [] in answers
    assert all(answer in ([], "UNAVAILABLE") for answer in answers)
    assert (
        export(sidecar, bytes(500 * MIB), compression=grpc.Compression.Gzip) == "RESOURCE_EXHAUSTED"
    )
    assert peak_memory(sidecar.process) < MAX_MEMORY


def connect(address):
    host, port = address.removeprefix("http://").removesuffix("/metrics").split(":")
    return socket.create_connection((host, int(port)), 30)


def stall_over_grpc(sidecar):
    connection, h2 = connect(sidecar.grpc), H2Connection()
    h2.initiate_connection()
    head = {":method": "POST", ":scheme": "http", ":path": EXPORT_METHOD, ":authority": "s"}
    h2.send_headers(1, [*head.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    h2.send_data(1, struct.pack(">BI", 0, 10**6) + bytes(16_000))
    connection.sendall(h2.data_to_send())
    h2.receive_data(connection.recv(65536))
    connection.sendall(h2.data_to_send())
    return connection


def stall_over_http(sidecar):
    connection = connect(sidecar.url)
    connection.sendall(
        b"POST /v1/runs HTTP/1.1\r\nhost: localhost\r\ncontent-length: 33000000\r\n\r\n["
    )
    return connection


def test_stalled_uploads_hold_up_no_healthy_host(new_sidecar, new_plugin):
    sidecar = new_sidecar()
    with ExitStack() as stalled:
        for stall in [stall_over_grpc, stall_over_http] * 100:
            stalled.enter_context(stall(sidecar))
        plugin = new_plugin(sidecar.grpc, spool_dir=False)
        plugin.export(a_run())
        assert plugin.flush(30)
        assert sidecar.send(a_run())["accepted"] == 1


def test_idle_connections_and_endless_headers_close_no_door(new_sidecar, new_plugin):
    sidecar = new_sidecar(start=False)
    sidecar.command = [program("prlimit"), "--nofile=512:512", *sidecar.command]
    sidecar.start()
    with ExitStack() as idle:
        for address in [sidecar.url, sidecar.metrics_url, sidecar.grpc] * 300:
            idle.enter_context(connect(address))
        assert sidecar.send(a_run())["accepted"] == sidecar.metrics()("traces_received_total") == 1
        plugin = new_plugin(sidecar.grpc, spool_dir=False)
        plugin.export(a_run())
        assert plugin.flush(30)
    with connect(sidecar.url) as endless, pytest.raises(ConnectionError):
        endless.sendall(b"GET / HTTP/1.1\r\nx: " + b"x" * 100 * MIB)
    assert len(sidecar.log) < 2000
