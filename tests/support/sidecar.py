"""A real `runtrace serve` process.

Under `make test-plugin` only SIDECAR_PYTHON has the sidecar's package, so nothing here imports it.
"""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import zstandard
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts import spool_folder
from tests.support.waiting import free_port, until, web

RUNTRACE = [os.environ.get("SIDECAR_PYTHON", sys.executable), "-m", "runtrace_sidecar"]
SPOOL_DIR = "RUNTRACE_SPOOL_DIR"
COMPRESSED = {"chunks": "spans", "open_runs": "segment", "totals": "sums"}


def clean_env(**extra):
    ours = ("OTEL_", "RUNTRACE_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k == SPOOL_DIR}
    return {k: v for k, v in kept.items() if not k.lower().endswith("_proxy")} | extra


def run(command, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 100} | options
    return subprocess.run(list(map(str, command)), env=clean_env(**(env or {})), **options)


def complaints(result):
    """Its stderr, but for what `runtrace.attach()` rightly says of the tests' own environment."""
    return re.sub(r"runtrace: strands is installed but .*\n", "", result.stderr)


def runtrace(*arguments, **options):
    return run([*RUNTRACE, *arguments], **options)


def peak_memory(process):
    """The most bytes that the process has had resident."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return psutil.Process(process.pid).memory_info().rss
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def series(self, name, /, **labels):
        name = f"runtrace_{name}"
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, /, **labels):
        """The sum over the matching series."""
        return sum(sample.value for sample in self.series(name, **labels))

    def losses(self):
        return {
            (outcome, s.labels["stage"], s.labels["reason"]): s.value
            for outcome in ("failed", "dropped")
            for s in self.series(f"traces_{outcome}_total")
            if s.value
        }

    def assert_balanced(self):
        for unit in ("traces", "spans"):
            came = self(f"{unit}_received_total") + self(f"{unit}_retried_total")
            failed = self(f"{unit}_failed_total", stage="sidecar")
            assert came == self(f"{unit}_exported_total") + failed + self(f"{unit}_pending")


class Sidecar:
    """Keeps its addresses and data across restarts."""

    def __init__(self, folder, *flags, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.data = folder / "data"
        self.command = RUNTRACE
        self.flags = list(flags)
        self.env = env or {}
        self.grpc = f"127.0.0.1:{free_port()}"
        self.url = f"http://127.0.0.1:{free_port()}"
        self.metrics_url = f"http://127.0.0.1:{free_port()}/metrics"
        self.process = None
        # An earlier test may have had these ports, and left runs for them.
        for address in (self.grpc, self.url) if SPOOL_DIR in os.environ else ():
            shutil.rmtree(spool_folder(address.removeprefix("http://")), ignore_errors=True)
        self._log = folder / "log"

    @property
    def log(self):
        return self._log.read_text()

    def arguments(self):
        http, metrics = (url.split("/")[2] for url in (self.url, self.metrics_url))
        addresses = ["--grpc", self.grpc, "--http", http, "--metrics", metrics]
        return ["--data-dir", str(self.data), *addresses, *map(str, self.flags)]

    def start(self):
        with self._log.open("a") as log:
            seen = len(self.log)
            command = [*self.command, "serve", *self.arguments()]
            self.process = subprocess.Popen(
                command, env=clean_env(**self.env), stdout=log, stderr=log
            )
        until(lambda: "\n  traces " in self.log[seen:] or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        banner = dict(re.findall(r"^  (\w+) +(\S+)", self.log[seen:], re.MULTILINE))
        self.grpc, self.url, self.metrics_url = banner["gRPC"], banner["HTTP"], banner["metrics"]
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(20)

    def post(self, body, service=None, **options):
        content = json.dumps(body) if isinstance(body, dict | list) else body
        params = {"service": service} if service else None
        return web.post(f"{self.url}/v1/runs", content=content, params=params, **options)

    def send(self, body, **options):
        response = self.post(body, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def get(self, path, **params):
        return web.get(self.url + path, params=params).raise_for_status().json()

    def metrics(self):
        metrics = Metrics(web.get(self.metrics_url).raise_for_status().text)
        metrics.assert_balanced()
        return metrics

    def drained(self, timeout=30):
        """The metrics, once nothing is pending."""
        return until(lambda: not (m := self.metrics())("spans_pending") and m, timeout)

    def everything_written(self):
        """The journal, raw and decompressed, the metrics and the log, as bytes."""
        files = b"".join(file.read_bytes() for file in self.data.iterdir())
        journal = f"{(self.data / 'journal.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(journal, uri=True)) as db:
            for table, column in COMPRESSED.items():
                for (stored,) in db.execute(f"SELECT {column} FROM {table}"):
                    files += zstandard.decompress(stored)
        return files + self.metrics().text.encode() + self.log.encode()
