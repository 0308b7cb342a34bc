"""Real Node processes that hold the plugin, each test with a spool of its own."""

import json
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.backend import Reply
from tests.support.programs import javascript
from tests.support.runs import ROOT, a_run
from tests.support.sidecar import SPOOL_DIR, clean_env

PRELUDE = f"""
import * as fs from 'node:fs';
import {{ once }} from 'node:events';
import {{ setTimeout as sleep }} from 'node:timers/promises';
import {{ createPlugin }} from '{ROOT}/js/dist/index.js';
import {{ createSidecarExporter }} from '{ROOT}/js/dist/fevex.js';
import {{ attachNom }} from '{ROOT}/js/dist/nom.js';
const aRun = (fields) => ({{ ...{json.dumps(a_run())}, runId: crypto.randomUUID(), ...fields }});
const say = (value) => fs.writeSync(1, JSON.stringify(value) + '\\n');
const counts = (plugin) => {{
  const {{ exported, failed, dropped, queued, active, errors }} = plugin.stats();
  if (errors) throw new Error('the plugin kept an error from its host');
  return [exported, failed, dropped, queued + active];
}};
const told = async () => {{ await once(process.stdin.resume(), 'data'); process.stdin.pause(); }};
const until = async (condition) => {{ while (!condition()) await sleep(10); }};
const die = () => process.kill(process.pid, 'SIGKILL');
"""


class NodeHost(subprocess.Popen):
    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return json.loads(line)

    def tell(self):
        print(file=self.stdin, flush=True)

    def end(self, returncode=0):
        """Its log."""
        _, log = self.communicate(timeout=30)
        assert self.returncode == returncode, log
        return log


class StandIn(ThreadingHTTPServer):
    """For answers that no sidecar gives. `behaviour(body)` may block, and may give a Reply."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), StandInHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behaviour = lambda body: None
        self.bodies, self.reports = [], []
        self.released = threading.Event()


class StandInHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append(body)
        self.server.reports.append(json.loads(self.headers["runtrace-report"]))
        reply = self.server.behaviour(body) or Reply(body=b'{"rejected": []}')
        self.send_response(reply.status)
        if reply.retry_after:
            self.send_header("retry-after", reply.retry_after)
        self.send_header("content-length", len(reply.body or b""))
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(reply.body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(SPOOL_DIR, str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def start_node(tmp_path, root):
    """Starts a module with `input` bound to the given value, and `url` as its sidecar."""
    made = []

    def start(source, url, value=None, env=None, **options):
        script = tmp_path / f"host-{len(made)}.mjs"
        script.write_text(
            f"{PRELUDE}const input = JSON.parse({json.dumps(json.dumps(value))});\n{source}"
        )
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = clean_env(RUNTRACE_URL=url, **(env or {}))
        made.append(NodeHost([javascript(), script], env=env, text=True, **pipes, **options))
        return made[-1]

    yield start
    for host in made:
        with host:
            host.kill()
