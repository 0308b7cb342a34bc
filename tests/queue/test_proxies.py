"""The Python plugin's gRPC client, behind nginx and before other gRPC servers."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from runtrace.contract.addresses import SERVICE
from runtrace.contract.refusals import TooLarge, Unavailable
from runtrace.export.transport import Connection, Target
from tests.support.programs import Server, program
from tests.support.runs import a_run, some_runs
from tests.support.waiting import free_port, until


@contextmanager
def nginx(folder, upstream, settings=""):
    """On its stock settings, but for those given. Yields its address."""
    address, ready = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{
            access_log access.log;
            {" ".join(f"{kind}_temp_path temp;" for kind in kinds)}
            limit_req_zone $server_port zone=all:1m rate=5r/s;
            server {{ listen {ready}; return 204; }}
            server {{ listen {address} http2; {settings} location / {{ grpc_pass {upstream}; }} }}
        }}""")
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with Server(folder, command, f"http://{ready}"):
        yield address


def statuses(folder):
    return [line.split('"')[2].split()[0] for line in (folder / "access.log").open()]


@pytest.mark.backends
def test_its_size_limit_costs_only_a_run_that_is_over_it_alone(sidecar, tmp_path, new_plugin):
    with nginx(tmp_path, sidecar.grpc) as address:
        plugin = new_plugin(address)
        plugin.export(huge := a_run(sessionId=os.urandom(1_500_000).hex()))
        for run in some_runs(1000, spans=20):
            plugin.export(run)
        with plugin.run("long") as run:
            for _ in range(5000):
                run.tool("t", call_id="c" * 1000).end()
        assert not plugin.flush(30)
    assert [(each.run_id, each.reason) for each in plugin.stats().failures] == [
        (huge["runId"], "too_large")
    ]
    assert sidecar.drained()("spans_exported_total") == 21_000 + 5001
    assert statuses(tmp_path).count("413") == 1


@pytest.mark.backends
def test_a_batch_over_a_lower_limit_is_split(sidecar, tmp_path, new_plugin):
    with nginx(tmp_path, sidecar.grpc, "client_max_body_size 50k;") as address:
        plugin = new_plugin(address)
        for run in some_runs(300, spans=20):
            plugin.export(run)
        assert plugin.flush(30)
    assert (plugin.stats().exported, "413" in statuses(tmp_path)) == (300, True)


@pytest.mark.backends
def test_a_rate_limit_or_a_bad_gateway_fails_no_run(new_sidecar, tmp_path, new_plugin, caplog):
    sidecar = new_sidecar(start=False)
    with nginx(tmp_path, sidecar.grpc, "limit_req zone=all; limit_req_status 429;") as address:
        plugin = new_plugin(address)
        plugin.export(a_run())
        until(lambda: "Runs wait" in caplog.text)
        assert "answers 502" in caplog.text or "rate limit" in caplog.text
        sidecar.start()
        for run in some_runs(4):
            plugin.export(run)
            assert plugin.flush(20)
    assert (plugin.stats().exported, {"429", "502"} <= set(statuses(tmp_path))) == (5, True)


@pytest.mark.backends
def test_an_answer_that_follows_a_goaway_counts(sidecar, tmp_path, new_plugin):
    with nginx(tmp_path, sidecar.grpc, "keepalive_requests 2;") as address:
        plugin = new_plugin(address)
        for run in some_runs(10):
            plugin.export(run)
            assert plugin.flush(20)
    assert [sidecar.metrics()(f"traces_{n}_total") for n in ("received", "duplicate")] == [10, 0]


@pytest.mark.parametrize(
    ("size", "refusal"), [(10, Unavailable), (2000, TooLarge)], ids=["a rate limit", "too large"]
)
def test_resource_exhausted_means_too_large_only_if_it_says_so(size, refusal):
    def refuse(request, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "over quota: at most 5 calls a second")

    methods = {"Export": grpc.unary_unary_rpc_method_handler(refuse)}
    handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
    options = [("grpc.max_receive_message_length", 1000)]
    server = grpc.server(ThreadPoolExecutor(1), handlers, options=options)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with pytest.raises(refusal):
            Connection(Target(f"127.0.0.1:{port}", 10)).export(bytes(size))
    finally:
        server.stop(0)
