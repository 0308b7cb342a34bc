"""Real third-party servers, on loopback, with their own telemetry off."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.runs import ROOT
from tests.support.sidecar import clean_env
from tests.support.waiting import free_port, until, web


def program(*names):
    """The path of a program. Its absence skips the test on a user's machine, and fails it in CI."""
    path = f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"{names[0]} is not installed")


def javascript():
    """Node, or the runtime that JS_RUNTIME names, such as bun. `make test` builds js/dist."""
    return program(os.environ.get("JS_RUNTIME", "node"))


def chromium(playwright):
    """No name but localhost resolves in it, so neither the browser nor a page can call out."""
    closed = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
    path = program("chromium", "chromium-browser", "google-chrome")
    return playwright.chromium.launch(executable_path=path, args=["--disable-quic", closed])


class Server:
    def __init__(self, folder, command, ready_url, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._command, self._ready_url, self._env = folder, command, ready_url, env
        self.process = None

    def start(self):
        log = self._folder / "log"
        with log.open("a") as file:
            env = clean_env(**(self._env or {}))
            self.process = subprocess.Popen(
                list(map(str, self._command)), cwd=self._folder, env=env, stdout=file, stderr=file
            )
        until(
            lambda: self.process.poll() is not None or web.get(self._ready_url).status_code < 500,
            90,
        )
        assert self.process.poll() is None, log.read_text()[-3000:]
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    __enter__ = start

    def __exit__(self, *error):
        self.stop()


class Jaeger(Server):
    """Runs the configuration that `make jaeger` does, on free ports."""

    def __init__(self, folder):
        ports = {name: free_port() for name in ("GRPC", "HTTP", "UI", "QUERY_GRPC")}
        self.url = f"http://127.0.0.1:{ports['UI']}"
        self.otlp = {
            "grpc": f"http://127.0.0.1:{ports['GRPC']}",
            "http/protobuf": f"http://127.0.0.1:{ports['HTTP']}",
        }
        command = [program("jaeger"), "--config", ROOT / "deploy" / "jaeger.yml"]
        env = {f"JAEGER_{name}_PORT": str(port) for name, port in ports.items()}
        env["OTEL_TRACES_SAMPLER"] = "always_off"
        super().__init__(folder, command, f"{self.url}/api/services", env)

    def trace(self, trace_id, spans):
        def whole():
            found = web.get(f"{self.url}/api/traces/{trace_id}").json()["data"]
            return found and len(found[0]["spans"]) >= spans and found[0]

        return until(whole, 60)


class Prometheus(Server):
    """Runs deploy/prometheus.yml with local addresses, and at a quicker pace."""

    def __init__(self, folder, sidecars=(), alertmanager=None, gateways=(), other_jobs=()):
        config = yaml.safe_load((ROOT / "deploy" / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "dashboards" / "alerts.yml")]
        [manager] = config["alerting"]["alertmanagers"]
        targets = {
            "runtrace": [each.metrics_url.split("/")[2] for each in sidecars],
            "runtrace-gateway": list(gateways),
        }
        for job in config["scrape_configs"]:
            job["static_configs"][0]["targets"] = targets[job["job_name"]]
        config["scrape_configs"] += other_jobs
        manager["static_configs"][0]["targets"] = [alertmanager] if alertmanager else []
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        command = [
            program("prometheus"),
            f"--config.file={write_json(folder / 'config.yml', config)}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
            "--enable-feature=exemplar-storage",
        ]
        super().__init__(folder, command, f"{self.url}/-/ready")

    def api(self, path, **params):
        answer = web.get(f"{self.url}/api/v1/{path}", params=params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.api("query", query=query)["result"]]

    def alerts(self):
        """The labels of those that fire, and of those that will once their `for` has passed."""
        return [each["labels"] for each in self.api("alerts")["alerts"]]

    def wait_for_evaluations(self, count=3):
        """Of every group of rules, from now on. Fails if a rule does."""

        def latest():
            groups = self.api("rules")["groups"]
            assert not [rule for each in groups for rule in each["rules"] if rule.get("lastError")]
            return {(each["name"], each["lastEvaluation"]) for each in groups}

        for _ in range(count):
            before = latest()
            until(lambda before=before: before.isdisjoint(latest()))


def write_json(path, config):
    """JSON is YAML, so this writes any of these servers' configuration."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config))
    return path
