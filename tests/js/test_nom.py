import functools
import threading
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.otlp import outline
from tests.support.runs import CANARY, RECORDINGS, read_lines
from tests.support.waiting import until

REPLAY = """
import { attachNom } from 'runtrace-plugin/nom';
const listeners = [];
attachNom({ subscribeEvents: (listener) => (listeners.push(listener), () => {}) });
const unreadable = { get() { process.exit(1); } };
for (const event of input) {
  for (const key of ['input', 'output', 'props']) Object.defineProperty(event, key, unreadable);
  listeners[0](event);
}
"""
STAGES = ["validate input", "authorize", "execute", "validate output", "map"]
TABLE, SUMMARY = "shipments-table", "delivery-summary"


def request(outcome="", stages=STAGES, last="", component=TABLE):
    lines = [f"request {component}{outcome and f' [{outcome}]'}", *(f"  {name}" for name in stages)]
    return [*lines[:-1], lines[-1] + (last and f" [{last}]")]


def failed(code, stages, component=TABLE):
    return request(f"failed {code}", stages, f"failed {code}", component)


SCENARIOS = {
    "01-success": request(),
    "02-empty": request("empty"),
    "03-invalid-output": failed("invalid-output", STAGES[:4]),
    "04-execution-failed": failed("execution-failed", STAGES[:3]),
    "05-mapping-failed": failed("mapping-failed", STAGES),
    "06-invalid-input": failed("invalid-input", STAGES[:1]),
    "07-superseded": request("cancelled superseded", STAGES[:3], "cancelled") + request(),
    "08-refetch": request() + request(),
    "09-two-components": request() + request(component=SUMMARY),
    "10-approval": failed("authorization-denied", STAGES[:2]) + request(),
}
OTHERS = {
    "caller-abort": request("cancelled aborted", STAGES[:3], "cancelled"),
    "external-adapter": request("", ["execute externally", "map"], "", SUMMARY)
    + failed("adapter-failed", ["execute externally"], SUMMARY)
    + request("cancelled abandoned", ["wait"], "cancelled", SUMMARY),
    "verbatim": request()
    + request("empty")
    + SCENARIOS["05-mapping-failed"]
    + request(component=SUMMARY),
}


def events(name):
    return read_lines(RECORDINGS / "nom" / f"{name}.jsonl")


@pytest.mark.parametrize("name", SCENARIOS | OTHERS)
def test_each_recording(name, run_module, stack):
    run_module(REPLAY, events(name), stack.env)
    spans = stack.spans()
    assert outline(spans) == (SCENARIOS | OTHERS)[name]
    assert all(span.is_error == (span.status == "failed") for span in spans)
    first, *later = [span for span in spans if span.run_id]
    if name == "03-invalid-output":
        assert first.attributes["runtrace.request.issue_paths"][:2] == [
            "rangeLabel",
            "shipments.0.id",
        ]
    if name == "07-superseded":
        assert (first.links, later[0].links) == (
            [(later[0].trace, later[0].id)],
            [(first.trace, first.id)],
        )
    if name == "08-refetch":
        flags = [run.attributes["runtrace.request.has_previous_props"] for run in (first, *later)]
        assert flags == [False, True]


def test_repeated_request_ids_outcomes_per_component_and_no_leak(run_module, new_sidecar, backend):
    sidecar = new_sidecar("--content", "all", backend=backend)
    assert CANARY in str(events("verbatim"))
    for replayed in (events("all-scenarios") * 2, events("verbatim")):
        run_module(REPLAY, replayed, {"RUNTRACE_URL": sidecar.url})
    metrics = sidecar.drained()
    expected = [line for lines in SCENARIOS.values() for line in lines] * 2 + OTHERS["verbatim"]
    assert Counter(outline(backend.spans())) == Counter(expected)
    assert metrics("runs_total", kind="request", name=SUMMARY, status="completed") == 3
    assert metrics("runs_total", name=TABLE, status="failed") == 11
    for code, count in (("empty", 3), ("superseded", 2), ("authorization-denied", 2)):
        assert metrics("run_codes_total", name=TABLE, code=code) == count
    assert CANARY.encode() not in sidecar.everything_written() + b"".join(backend.accepted)


@pytest.fixture
def site(project):
    (project / "index.html").write_text("<!doctype html><title>shop</title>")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=project)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


ATTACH = """async ([endpoint, events]) => {
  const { attachNom } = await import('/node_modules/runtrace-plugin/dist/nom.js');
  const subscribeEvents = (listener) => ((window.emit = listener), () => {});
  window.nom = attachNom({ subscribeEvents }, { endpoint, service: 'shop', token: 'public' });
  events.forEach(emit);
  return nom.flush({ timeoutMs: 2000 });
}"""


@pytest.mark.backends
def test_a_page_delivers_through_allow_origin_also_as_it_is_left(page, site, new_sidecar, backend):
    sidecar = new_sidecar("--allow-origin", site, "--token", "public", backend=backend)
    page.goto(site.replace("127.0.0.1", "localhost"))
    assert page.evaluate(ATTACH, [sidecar.url, events("02-empty")]) is False

    page.goto(site)
    page.evaluate(ATTACH, [sidecar.url, events("07-superseded")])
    assert outline(backend.spans(10)) == SCENARIOS["07-superseded"]
    # With no timer left to fire, only the flush on leaving can send these.
    leave = "events => { setTimeout = () => 0; events.forEach(emit); location.search += 'next'; }"
    page.evaluate(leave, events("external-adapter"))
    assert outline(backend.spans(17)[10:]) == OTHERS["external-adapter"]
    assert sidecar.metrics()("plugin_uptime_seconds") == 0

    # A browser sends only so much for a page that is gone. The rest is counted.
    page.wait_for_url("**/?next")
    page.evaluate(ATTACH, [sidecar.url, []])
    page.evaluate(leave, events("06-invalid-input") * 200)
    counted = ("traces_received_total", "traces_dropped_total")
    until(lambda: sum(map(sidecar.metrics(), counted)) == 5 + 200, timeout=10)


@pytest.mark.backends
def test_a_slow_request_of_a_page_shows_as_a_notice_and_comes_whole(
    page, site, new_sidecar, backend
):
    sidecar = new_sidecar("--allow-origin", site, backend=backend)
    page.goto(site)
    page.evaluate(ATTACH, [sidecar.url, events("01-success")[:3]])
    [row] = until(lambda: sidecar.get("/v1/runs", status="running")["runs"])
    assert (row["currentSpan"]["name"], sidecar.metrics()("spans_received_total")) == ("execute", 0)
    page.evaluate("events => events.forEach(emit)", events("01-success")[3:])
    assert outline(backend.spans(6)) == SCENARIOS["01-success"]
    assert sidecar.metrics()("plugin_spool_failing") == 0
