import threading
import time
from email.utils import formatdate
from itertools import count

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.backend import PROTOCOLS, Reply
from tests.support.runs import a_run, a_span, some_runs
from tests.support.sidecar import runtrace
from tests.support.waiting import until

SECRET = {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer s3cret"}
QUICK = {"OTEL_EXPORTER_OTLP_TIMEOUT": "300"}


def ids(runs):
    return sorted(run["runId"] for run in runs)


def assert_all_arrive(sidecar, backend, runs):
    assert not sidecar.drained().losses()
    assert sorted(backend.run_ids()) == ids(runs)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("down", "cannot be reached"),
        ("hanging", "did not answer in time"),
        ("resetting", "Runs wait in the journal"),
        ("unavailable", "Runs wait in the journal"),
    ],
)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_outage_loses_nothing_and_is_logged_once(
    protocol, fault, words, new_sidecar, new_backend
):
    backend = new_backend(protocol, start=fault != "down")
    replies = {"resetting": Reply(reset=True), "unavailable": Reply(503, body=b"s3cret")}
    backend.behaviour = backend.hang if fault == "hanging" else lambda body: replies[fault]
    sidecar = new_sidecar(backend=backend, env=SECRET | QUICK)
    sidecar.send(runs := some_runs(20))
    metrics = until(lambda: (m := sidecar.metrics())("backend_errors_total") >= 3 and m)
    assert (metrics("traces_pending"), metrics.losses()) == (20, {})
    assert metrics("oldest_pending_age_seconds") > 0
    assert sidecar.get("/v1/status")["backend"]["failing"]
    assert sidecar.log.count(words) == 1
    assert b"s3cret" not in sidecar.everything_written()

    sidecar.kill()
    backend.heal()
    if fault == "down":
        backend.start()
    sidecar.env = backend.env
    assert_all_arrive(sidecar.start(), backend, runs)


def test_a_slow_backend_holds_up_no_acknowledgement(new_sidecar, either_backend):
    either_backend.behaviour = lambda body: either_backend.released.wait(60) and None
    sidecar = new_sidecar(backend=either_backend, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "0"})
    runs = some_runs(30)
    assert [sidecar.send(run)["accepted"] for run in runs] == [1] * 30
    either_backend.released.set()
    assert_all_arrive(sidecar, either_backend, runs)
    assert len(either_backend.accepted) <= 2


def test_a_link_too_slow_for_large_requests_gets_smaller_ones(new_sidecar, backend):
    backend.behaviour = lambda body: backend.hang(body) if len(body) > 300_000 else None
    sidecar = new_sidecar(backend=backend, env=QUICK)
    sidecar.send(runs := some_runs(400, spans=9))
    sidecar.drained()
    assert sorted(set(backend.run_ids())) == ids(runs)


@pytest.mark.parametrize(
    ("protocol", "status", "as_date"),
    [
        ("grpc", 429, False),
        ("grpc", 503, False),
        (PROTOCOLS[1], 429, False),
        (PROTOCOLS[1], 503, True),
    ],
)
def test_throttling_is_obeyed(protocol, status, as_date, new_sidecar, new_backend):
    backend, times = new_backend(protocol), []

    def throttle_once(body):
        times.append(time.time())
        delay = formatdate(times[0] + 2, usegmt=True) if as_date else 1
        return Reply(status, retry_after=delay) if len(times) == 1 else None

    backend.behaviour = throttle_once
    sidecar = new_sidecar(backend=backend)
    sidecar.send(runs := some_runs(3))
    assert_all_arrive(sidecar, backend, runs)
    assert times[1] - times[0] >= 0.99


def test_a_size_limit_splits_batches_and_then_runs(new_sidecar, either_backend):
    either_backend.behaviour = lambda body: Reply(413) if len(body) > 4000 else None
    sidecar = new_sidecar(backend=either_backend)
    unfit = a_run(agentName="x" * 4000)
    sidecar.send([*some_runs(10), a_run(spans=[a_span() for _ in range(99)]), unfit])
    assert sidecar.drained().losses() == {("failed", "sidecar", "too_large"): 1}
    assert len({span.id for span in either_backend.spans()}) == len(either_backend.spans()) == 110


def test_a_poisonous_run_fails_alone(new_sidecar, either_backend):
    either_backend.behaviour = lambda body: Reply(400) if b"poison" in body else None
    sidecar = new_sidecar(backend=either_backend)
    runs = some_runs(100, spans=2)
    sidecar.send([*runs[:37], poison := a_run(agentName="poison"), *runs[37:]])
    assert sidecar.drained().losses() == {("failed", "sidecar", "backend_rejected"): 1}
    assert sorted(either_backend.run_ids()) == ids(runs)
    assert ids(sidecar.get("/v1/runs", delivery="failed")["runs"]) == ids([poison])
    assert len(sidecar.get(f"/v1/runs/{runs[37]['runId']}")["spans"]) == 3


HTML = Reply(headers={"content-type": "text/html"}, body=b"<html>Sign in</html>")
JSON_PARTIAL = Reply(
    headers={"content-type": "application/json"}, body=b'{"partialSuccess": {"rejectedSpans": "2"}}'
)
OF_THE_BACKEND = {
    "400": (Reply(400), "bad_data"),
    "401": (Reply(401, body=b"Bearer s3cret"), "unauthorized"),
    "404": (Reply(404), "not_found"),
    "500": (Reply(500), "error"),
    "503": (Reply(503, body=b"connection refused by the certificate store"), "busy"),
    "html": (HTML, "not_otlp"),
    "quota": (Reply(429, body=b"the queue's size is at its limit"), "quota"),
    "403": (Reply(403), "unauthorized"),
    "408": (Reply(408), "timeout"),
    "redirect": (Reply(307, headers={"location": "/login"}), "redirect"),
    "json-error": (Reply(headers=JSON_PARTIAL.headers, body=b'{"error": "no"}'), "not_otlp"),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_says_nothing_of_the_data_fails_nothing_and_names_its_cause(
    protocol, new_sidecar, new_backend
):
    backend, runs = new_backend(protocol), []
    sidecar = new_sidecar(backend=backend, env=SECRET)
    names = list(OF_THE_BACKEND)
    for name in names[:7] if protocol == "grpc" else names[:6] + names[7:]:
        reply, cause = OF_THE_BACKEND[name]
        backend.behaviour = lambda body, reply=reply: reply
        sidecar.send(some := some_runs(100))
        until(lambda cause=cause: sidecar.metrics()("backend_failing", cause=cause))
        backend.heal()
        runs += some
        assert not sidecar.drained()("backend_failing")
    assert_all_arrive(sidecar, backend, runs)
    assert b"s3cret" not in sidecar.everything_written()


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [*((each, Reply(rejected_spans=40)) for each in PROTOCOLS), (PROTOCOLS[1], JSON_PARTIAL)],
)
def test_a_partial_success_is_counted_kept_and_retried(protocol, reply, new_sidecar, new_backend):
    backend = new_backend(protocol)
    backend.behaviour = lambda body: reply
    sidecar = new_sidecar(backend=backend)
    sidecar.send(runs := some_runs(100))
    metrics = sidecar.drained()
    assert metrics.losses() == {("failed", "sidecar", "backend_partial"): 100}
    last_loss = metrics("last_loss_timestamp_seconds", reason="backend_partial")
    assert last_loss == pytest.approx(time.time(), abs=60)
    assert len(backend.headers) == 1
    until(lambda: "runtrace retry --all" in sidecar.log)

    backend.heal()
    retry = ("retry", "--to", sidecar.url)
    assert runtrace(*retry).stdout == "0 run(s) queued again\n"
    assert runtrace(*retry, "--all").stdout == "100 run(s) queued again\n"
    assert sidecar.drained()("traces_retried_total") == 100
    assert sorted(backend.run_ids()) == ids(runs)


def test_a_success_with_a_warning_is_logged_without_our_secret(new_sidecar, either_backend):
    warning = {"error_message": "s3cret is about to expire\n"}
    body = ExportTraceServiceResponse(partial_success=warning).SerializeToString()
    either_backend.behaviour = lambda _: Reply(body=body)
    sidecar = new_sidecar(backend=either_backend, env=SECRET)
    sidecar.send(a_run())
    assert sidecar.drained()("traces_exported_total") == 1
    assert "warns: *** is about to expire" in sidecar.log


def test_a_token_rotates_under_load_with_no_loss(new_sidecar, either_backend, tmp_path):
    backend, file, runs = either_backend, tmp_path / "headers", []
    file.write_text("authorization=Bearer%20old\n")
    sidecar = new_sidecar("--headers-file", file, backend=backend, env=SECRET)
    for token, text in (("old", None), ("new", "\ufeff# rotated\r\nAuthorization: Bearer new\r\n")):
        backend.token = f"Bearer {token}"
        for number in range(20):
            sidecar.send(some := some_runs(10))
            runs += some
            if text and number in (5, 10):
                file.write_text(text if number == 10 else "Bearer half-written")
        sidecar.drained()
    assert_all_arrive(sidecar, backend, runs)
    assert "half-written" not in sidecar.log


def test_many_requests_are_in_flight_when_a_backlog_meets_a_slow_backend(new_sidecar, new_backend):
    backend = new_backend(start=False)
    sidecar = new_sidecar(backend=backend)
    for _ in range(24):
        sidecar.send(some_runs(50, spans=99))
    sidecar.terminate()
    together, calls = threading.Barrier(10), count()

    def hold_ten(body):
        if 8 <= next(calls) < 18:
            together.wait(20)

    backend.behaviour = hold_ten
    backend.start()
    assert sidecar.start().drained()("spans_exported_total") == 120_000
    assert not together.broken


def test_a_json_success_as_langfuse_gives_is_a_success(sidecar, backend):
    backend.behaviour = lambda body: Reply(headers=JSON_PARTIAL.headers, body=b'{"name": "job"}')
    sidecar.send(a_run())
    assert sidecar.drained()("traces_exported_total") == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_untrusted_certificate_gets_nothing_and_mutual_tls_works(
    protocol, new_sidecar, new_backend, tls
):
    tls.mutual = True
    backend = new_backend(protocol, tls)
    files = {"CLIENT_CERTIFICATE": tls.cert, "CLIENT_KEY": tls.key}
    sidecar = new_sidecar(
        backend=backend, env={f"OTEL_EXPORTER_OTLP_{k}": str(v) for k, v in files.items()}
    )
    sidecar.send(runs := some_runs(3))
    until(lambda: "set OTEL_EXPORTER_OTLP_CERTIFICATE" in sidecar.log)
    assert not backend.headers
    sidecar.kill()
    sidecar.env["OTEL_EXPORTER_OTLP_CERTIFICATE"] = str(tls.ca)
    assert_all_arrive(sidecar.start(), backend, runs)


def test_runs_of_embedded_mode_are_exported_by_retry_all(new_sidecar, backend):
    sidecar = new_sidecar()
    sidecar.send(runs := some_runs(5))
    assert "has no backend" in runtrace("retry", "--all", "--to", sidecar.url).stderr
    sidecar.terminate()
    sidecar.env = backend.env
    assert runtrace("retry", "--all", "--to", sidecar.start().url).returncode == 0
    assert_all_arrive(sidecar, backend, runs)


def test_a_huge_attribute_or_a_surrogate_costs_no_span(new_sidecar, either_backend):
    sidecar = new_sidecar("--allow-attribute", "x", backend=either_backend)
    odd = [a_run(attributes={"x": "x" * 5_000_000}), a_run(agentName="\ud800")]
    sidecar.send(runs := some_runs(98) + odd)
    assert_all_arrive(sidecar, either_backend, runs)


def test_runs_that_a_proxy_chokes_on_are_set_aside_and_hold_up_no_other(sidecar, backend):
    backend.behaviour = lambda body: Reply(502) if len(body) > 200_000 or b"stuck" in body else None
    sidecar.send(large := a_run(spans=[a_span() for _ in range(2000)]))
    sidecar.drained()
    stuck, healthy = some_runs(2, agentName="stuck"), some_runs(1099)
    sidecar.send([stuck[0], *healthy, stuck[1]])
    metrics = until(
        lambda: (m := sidecar.metrics())("traces_set_aside") == m("traces_pending") and m
    )
    assert (metrics("traces_pending"), metrics("backend_failing"), metrics.losses()) == (2, 0, {})
    assert sorted(backend.run_ids()) == ids([large, *healthy])
    listed = sidecar.get("/v1/runs", delivery="pending")["runs"]
    assert [row["deliveryReason"] for row in listed] == ["set_aside"] * 2

    sidecar.kill()
    backend.heal()
    assert_all_arrive(sidecar.start(), backend, [large, *healthy, *stuck])
