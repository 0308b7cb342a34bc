"""`inspect --api`, against a server that replays a Fevex host's recorded answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runtrace_sidecar.cli.fevex import inspect_fevex
from runtrace_sidecar.errors import UserError
from tests.support.runs import CANARY, RECORDINGS
from tests.support.sidecar import runtrace

FOLDER = RECORDINGS / "fevex-http"
EXCHANGES = {
    each["body"]: each
    for index in ("index.json", "legacy-index.json")
    for each in json.loads((FOLDER / index).read_text())
}


def request(name):
    """The run id and the headers of the request that `name` answered."""
    recorded = EXCHANGES[name]["request"]
    return recorded["path"].split("/")[3], recorded["headers"]


def frames(name):
    return [frame + b"\n\n" for frame in (FOLDER / name).read_bytes().split(b"\n\n") if frame]


def event_ids(name):
    return [frame.split()[1].decode() for frame in frames(name)]


class Replay(BaseHTTPRequestHandler):
    def do_GET(self):  # Any other method gets 501.
        names = ("last-event-id", "authorization")
        headers = {name: self.headers[name] for name in names if name in self.headers}
        asked = {"method": "GET", "path": self.path, "headers": headers}
        found = [each for each in EXCHANGES.values() if each["request"] == asked]
        exchange = found[0] if found else EXCHANGES["error-route-not-found.json"]
        chunks = (
            self.server.stream(headers)
            if self.server.stream and self.path.endswith("/events")
            else None
        )
        self.send_response(200 if chunks else exchange["status"])
        self.end_headers()
        for chunk in chunks or [(FOLDER / exchange["body"]).read_bytes()]:
            self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        server.url, server.stream = f"http://127.0.0.1:{server.server_port}", None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_paused_run_shows_its_metadata_and_nothing_else(host):
    run_id, _ = request("run-paused.json")
    result = runtrace("inspect", run_id, "--api", host.url)
    assert json.loads(result.stdout) == {
        "id": run_id,
        "sessionId": "ca5a3689-e4fa-4eec-8286-47b3828282df",
        "kind": "agent",
        "name": "refunder",
        "revision": 4,
        "createdAt": "2027-01-02T07:18:02.114Z",
        "updatedAt": "2027-01-02T07:18:02.124Z",
        "status": "paused",
        "pauseType": "approval",
    }


@pytest.mark.parametrize("name", [name for name in EXCHANGES if name.endswith(".sse")])
def test_every_recorded_stream(name, host, capsys):
    run_id, headers = request(name)
    inspect_fevex(host.url, run_id, True, headers.get("last-event-id"), 10_000)
    printed = capsys.readouterr().out
    run, *events = map(json.loads, printed.splitlines())
    assert (run["id"], [event["id"] for event in events]) == (run_id, event_ids(name))
    assert all({"sequence", "type", "timestamp"} <= event.keys() for event in events)
    assert all("toolName" in event for event in events if event["type"].startswith("tool."))
    assert CANARY not in printed


def test_a_stream_that_is_cut_is_taken_up_after_the_last_whole_event(host, capsys):
    first, second, *rest = frames("events-live.sse")
    source = {"kind": "mcp", "connectionName": "crm\u2028"}
    remote = {"id": "x", "type": "tool.started", "payload": {"source": source | {"url": CANARY}}}
    rest.insert(0, f"data: {json.dumps(remote, ensure_ascii=False)}\n\n".encode())
    ids = event_ids("events-live.sse")
    answers = {None: [first, second[:-20]], ids[0]: [second, *rest]}
    host.stream = lambda headers: answers[headers.get("last-event-id")]
    inspect_fevex(host.url, request("events-live.sse")[0], True, None, 10_000)
    _, *events = map(json.loads, capsys.readouterr().out.splitlines())
    assert [event["id"] for event in events] == [*ids[:2], "x", *ids[2:]]
    assert events[2]["source"] == source


def test_the_timeout_ends_a_run_that_goes_on(host):
    done = threading.Event()

    def endless(headers):
        yield frames("events-live.sse")[0]
        done.wait(60)

    host.stream = endless
    run_id, _ = request("events-live.sse")
    result = runtrace("inspect", run_id, "--api", host.url, "--events", "--timeout-ms", "1500")
    done.set()
    assert (result.returncode, result.stdout.count("\n")) == (1, 2)
    assert result.stderr == "runtrace: gave up after 1500 ms; raise --timeout-ms to wait longer\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("error-invalid-cursor.json", "INVALID_CURSOR: --after must be"),
        ("legacy-error-invalid-cursor.json", "INVALID_CURSOR: --after must be"),
        ("error-run-not-found.json", "RUN_NOT_FOUND: the host has no such run"),
        ("error-forbidden.json", "FORBIDDEN: .* FEVEX_API_TOKEN"),
    ],
)
def test_problems_are_explained(name, words, host, monkeypatch):
    run_id, headers = request(name)
    monkeypatch.setenv("FEVEX_API_TOKEN", headers.get("authorization", "").removeprefix("Bearer "))
    with pytest.raises(UserError, match=words):
        inspect_fevex(host.url, run_id, True, headers.get("last-event-id"), 10_000)
