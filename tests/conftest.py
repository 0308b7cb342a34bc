import json
import os
import shutil
import sys
from contextlib import closing
from itertools import count, repeat
from types import SimpleNamespace

import pytest
import trustme
from hypothesis import HealthCheck, settings

from runtrace import Plugin
from tests.support.backend import PROTOCOLS, Backend
from tests.support.programs import chromium, javascript, program
from tests.support.runs import ROOT
from tests.support.sidecar import SPOOL_DIR, Sidecar, clean_env, run
from tests.support.waiting import until

FIRST_RELEASE = "a6fb047"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for _name in os.environ.keys() - clean_env().keys():
    del os.environ[_name]
os.environ |= {"GRPC_VERBOSITY": "NONE", "LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="session", autouse=True)
def _own_spool(tmp_path_factory):
    """Or a sidecar would sweep up what an earlier test run left for its port."""
    os.environ[SPOOL_DIR] = str(tmp_path_factory.mktemp("spool"))


@pytest.fixture
def new_sidecar(tmp_path):
    made, numbers = [], count()

    def make(*flags, backend=None, env=None, start=True):
        env = (backend.env if backend else {}) | (env or {})
        made.append(Sidecar(tmp_path / f"sidecar-{next(numbers)}", *flags, env=env))
        return made[-1].start() if start else made[-1]

    yield make
    for sidecar in made:
        sidecar.kill()
    for sidecar in made:
        if sidecar.process:
            assert "Traceback" not in sidecar.log
            assert "internal error" not in sidecar.log


@pytest.fixture
def new_backend():
    made = []

    def make(protocol="http/protobuf", tls=None, start=True):
        made.append(Backend(protocol, tls))
        return made[-1].start() if start else made[-1]

    yield make
    for backend in made:
        backend.stop()


@pytest.fixture
def new_plugin():
    """Fails the test if a plugin swallowed an error that the test did not expect."""
    made = []

    def make(*arguments, errors=0, **options):
        made.append((Plugin(*arguments, **options), errors))
        return made[-1][0]

    yield make
    for plugin, _ in made:
        plugin.shutdown(0)
    assert [plugin.stats().errors for plugin, _ in made] == [errors for _, errors in made]


@pytest.fixture
def backend(new_backend):
    return new_backend()


@pytest.fixture(params=PROTOCOLS)
def either_backend(request, new_backend):
    return new_backend(request.param)


@pytest.fixture
def sidecar(new_sidecar, backend):
    return new_sidecar(backend=backend)


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    def renewed():
        """A sidecar names only so many services, so each serves 30 tests."""
        while True:
            backend = Backend().start()
            sidecar = Sidecar(tmp_path_factory.mktemp("shared"), env=backend.env).start()
            try:
                yield from repeat((sidecar, backend), 30)
            finally:
                sidecar.kill()
                backend.stop()

    with closing(renewed()) as supply:
        yield supply


@pytest.fixture
def stack(_shared, new_plugin):
    """A sidecar and a backend that tests share, each under a service name of its own."""
    sidecar, backend = next(_shared)
    service = os.urandom(6).hex()
    plugin = new_plugin(sidecar.grpc, service)
    backend.accepted.clear()

    def spans():
        assert plugin.flush(20)
        until(lambda: not sidecar.get("/v1/status")["counters"]["pendingSpans"])
        return [span for span in backend.spans() if span.service == service]

    env = {"RUNTRACE_ENDPOINT": sidecar.grpc, "RUNTRACE_URL": sidecar.url}
    env["OTEL_SERVICE_NAME"] = service
    return SimpleNamespace(
        sidecar=sidecar, backend=backend, plugin=plugin, service=service, spans=spans, env=env
    )


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The first release's source and docs. With `env`, Python imports that `runtrace`."""
    folder = tmp_path_factory.mktemp("released")
    paths = ("sidecar", "js", "README.md", "docs")
    archive = run([program("git"), "archive", FIRST_RELEASE, *paths], cwd=ROOT, text=False)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the repository's history")
    run(["tar", "-x"], cwd=folder, input=archive.stdout, text=False, check=True)
    return SimpleNamespace(folder=folder, env={"PYTHONPATH": str(folder / "sidecar")})


@pytest.fixture
def run_script(tmp_path):
    def run_it(source, env, **options):
        (tmp_path / "host.py").write_text(source)
        return run([sys.executable, tmp_path / "host.py"], env, **options)

    return run_it


@pytest.fixture
def tls(tmp_path):
    files = SimpleNamespace(
        mutual=False, **{n: tmp_path / f"{n}.pem" for n in ("ca", "cert", "key")}
    )
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(files.ca)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    return files


@pytest.fixture
def page():
    """A tab in headless Chromium. An uncaught error in it fails the test."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = chromium(playwright)
        tab, errors = browser.new_page(viewport={"width": 1360, "height": 860}), []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert errors == []


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """An empty project with the packed package installed in it."""
    folder, npm = tmp_path_factory.mktemp("project"), program("npm")
    # From a copy, since packing rebuilds dist/, which other tests are running.
    source = shutil.copytree(
        ROOT / "js", folder / "source", ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    (source / "node_modules").symlink_to(ROOT / "js" / "node_modules")
    (folder / "package.json").write_text('{"type": "module"}')
    run([npm, "pack", "--pack-destination", folder], cwd=source, check=True)
    [package] = folder.glob("*.tgz")
    run([npm, "install", "--offline", "--no-audit", package], cwd=folder, check=True)
    return folder


@pytest.fixture
def run_module(project):
    """Runs a module in that project, with `input` bound to the given value, to its natural end."""

    def run_it(source, value, env):
        read = "const input = JSON.parse((await import('node:fs')).readFileSync(0, 'utf8'));"
        (project / "main.js").write_text(read + source)
        result = run([javascript(), "main.js"], env, cwd=project, input=json.dumps(value))
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run_it
