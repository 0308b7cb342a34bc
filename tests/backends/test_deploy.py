"""The deployment files, by their tools' own checkers. No container engine is needed."""

import json
import re
import shutil
import sys

import pytest

from tests.support.environments import passes
from tests.support.programs import program
from tests.support.runs import ROOT
from tests.support.sidecar import run, runtrace

pytestmark = pytest.mark.backends
DEPLOY = ROOT / "deploy"
TOKENS = {"RUNTRACE_TOKEN": "a", "RUNTRACE_ADMIN_TOKEN": "b"}


def assert_valid_settings(*arguments, env):
    """With local addresses and folders in place of the container's, which `doctor` would touch."""
    local = [f"--{door}=127.0.0.1:0" for door in ("grpc", "http", "metrics")]
    local.append("--spool-dir=false")
    env = {name: value for name, value in env.items() if not name.startswith("OTEL_")}
    assert runtrace("doctor", *arguments, *local, env=env).stdout.startswith("ok  settings")


def test_prometheus_and_alertmanager():
    checked = passes(program("promtool"), "check", "config", DEPLOY / "prometheus.yml")
    assert "1 rule files found" in checked
    passes(program("amtool"), "check-config", DEPLOY / "alertmanager.yml")


def test_compose():
    command = (
        program("docker-compose"),
        "--file",
        DEPLOY / "compose.yml",
        "config",
        "--format=json",
    )
    services = json.loads(passes(*command, env=TOKENS))["services"]
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {
        "127.0.0.1"
    }
    mounts = [mount for each in services.values() for mount in each.get("volumes", ())]
    assert all((DEPLOY / mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert_valid_settings(env=services["sidecar"]["environment"])

    image = (DEPLOY / "Dockerfile").read_text()
    [(group, folder)] = re.findall(r"--group (\d+) --mode 2770 (\S+)", image)
    assert services["demo"]["group_add"] == [group]
    for each in (services["sidecar"], services["demo"]):
        assert each["environment"]["RUNTRACE_SPOOL_DIR"] == folder
        assert {mount["target"]: mount["source"] for mount in each["volumes"]}[folder] == "spool"


def test_kubernetes():
    passes(program("kubernetes-validate"), "--strict", DEPLOY / "kubernetes.yml")


def test_the_dockerfiles_build_step_works_on_the_files_that_it_copies(tmp_path):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    for names in re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.MULTILINE):
        for name in names.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, tmp_path / name
            )
    step = re.search(r"^RUN (python .*?[^\\])$", dockerfile, re.MULTILINE | re.DOTALL)[1]
    step = step.replace("/opt/runtrace", str(tmp_path / "opt"))
    step = step.replace("pip --python", "python -m uv tool run pip --python")
    passes("sh", "-c", step.replace("python -m", f"{sys.executable} -m"), cwd=tmp_path)
    env = dict(re.findall(r"(RUNTRACE_\w+)=(\S+)", dockerfile))
    refusal = run([tmp_path / "opt/bin/runtrace", "serve"], env)
    assert "--require-backend is set" in refusal.stderr
