"""Each distribution works outside the checkout, however it is installed."""

import ast
import re
import sys
import tomllib

import pytest

from tests.support.environments import Environment, passes, uv
from tests.support.otlp import outline
from tests.support.runs import ROOT
from tests.support.sidecar import run

SIDECAR, PLUGIN = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "plugin")
)
SOURCES = [("wheel", "uv"), ("git", "uv"), ("sdist", "pip"), ("folder", "pip")]
HOST = """
import runtrace
with runtrace.attach() as plugin:
    with plugin.run("agent") as agent, agent.model("m") as call:
        call.usage(input_tokens=7)
    assert plugin.flush(20)
"""
HOST_WITH_OLD_LIBRARIES = """
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry import trace
from opentelemetry.proto.trace.v1 import trace_pb2
from runtrace import Plugin
from runtrace.plugin.opentelemetry import attach

plugin, app = Plugin(), FastAPI()
attach(plugin)
span = trace.get_tracer("framework").start_as_current_span

@app.get("/")
def answer():
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
    with span("invoke_agent agent"), span("chat m", attributes=call):
        return trace_pb2.Span(name="ok").name

assert TestClient(app).get("/").json() == "ok"
assert plugin.flush(20)
"""


def package(source, subdirectory, dist):
    """What a user would give the installer. A git URL installs what is committed."""
    if source == "git":
        return f"git+{ROOT.as_uri()}" + (subdirectory and f"#subdirectory={subdirectory}")
    if source == "folder":
        return ROOT / subdirectory
    uv("build", f"--{source}", "--out-dir", dist, ROOT / subdirectory)
    [built] = dist.glob("runtrace*")
    return built


def assert_delivers(environment, host, stack):
    passes(environment.python, "-c", host, env=stack.env, cwd=environment.folder)
    assert outline(stack.spans()) == ["invoke_agent agent", "  chat m"]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "env")


def test_both_distributions_have_the_same_extras():
    assert PLUGIN["optional-dependencies"] == SIDECAR["optional-dependencies"]


def test_the_plugin_imports_only_its_four_dependencies_outside_its_adapters():
    declared = {re.match(r"[\w-]+", each)[0] for each in PLUGIN["dependencies"]}
    assert len(declared) <= 4
    # The second is loaded only in a host that has OpenTelemetry.
    optional = ("runtrace/plugin/", "runtrace/recorder/otel_context.py")
    imported = set()
    for path in (ROOT / "plugin/runtrace").rglob("*.py"):
        if not path.relative_to(ROOT / "plugin").as_posix().startswith(optional):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {each.name for each in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module)
    packages = {name.removeprefix("google.").partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names - {"runtrace"} == declared


@pytest.mark.backends
@pytest.mark.parametrize(("source", "installer"), SOURCES)
def test_the_sidecar(source, installer, environment, tmp_path):
    environment.install(package(source, "", tmp_path / "dist"), installer=installer)
    assert "received 6  exported 6" in passes(environment.runtrace, "demo", cwd=tmp_path)
    for file in ("runtrace/py.typed", "runtrace_sidecar/page/index.html"):
        assert environment.package(file).exists()


@pytest.mark.backends
@pytest.mark.parametrize(("source", "installer"), SOURCES)
def test_the_plugin(source, installer, environment, stack, tmp_path):
    environment.install(package(source, "plugin", tmp_path / "dist"), installer=installer)
    assert_delivers(environment, HOST, stack)
    assert len(environment.versions()) <= 7
    assert environment.package("runtrace/py.typed").exists()
    assert not environment.package("runtrace_sidecar").exists()


@pytest.mark.backends
def test_the_plugin_beside_a_hosts_old_libraries(environment, stack):
    old = {
        "fastapi": "0.115",
        "httpx": "0.27",
        "opentelemetry-sdk": "1.27",
        "opentelemetry-proto": "1.27",
        "protobuf": "4.25",
    }
    before = environment.install(*(f"{name}=={at}.*" for name, at in old.items())).versions()
    environment.install(f"{ROOT / 'plugin'}[opentelemetry]")
    assert before.items() < environment.versions().items()
    assert_delivers(environment, HOST_WITH_OLD_LIBRARIES, stack)


@pytest.mark.backends
def test_doctor_warns_when_both_are_installed(environment, new_sidecar):
    doctor = [environment.runtrace, "doctor", *new_sidecar(start=False).arguments()]
    warning = "both runtrace-plugin and runtrace-sidecar are installed"
    environment.install(ROOT)
    assert warning not in passes(*doctor)
    environment.install(ROOT / "plugin")
    assert warning in run(doctor).stdout
