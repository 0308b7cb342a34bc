"""However a host dies, with no flush and no shutdown, every run that had ended arrives once."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.hosts import PRELUDE, age_files, run_names, spool_files, spool_folder
from tests.support.sidecar import clean_env
from tests.support.waiting import free_port, until, web

DEATHS = {
    "_exit": ("os._exit(0)", 0),
    "SIGTERM": ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    "SIGKILL": ("signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL),
    "crash": ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV),
}
ASGI_APP = f"""{PRELUDE}
import asyncio, pathlib
async def app(scope, receive, send):
    if scope["path"] == "/slow":
        with plugin.run("request") as run, run.model("m"):
            pathlib.Path(f"in-flight-{{run.run_id}}").touch()
            while not pathlib.Path("draining").exists():
                await asyncio.sleep(0.01)
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body"}})
"""
WSGI_APP = f"""{PRELUDE}
work("master")
def app(environ, start_response):
    work("request")
    start_response("200 OK", [])
    return [b""]
"""
CELERY_APP = f"""{PRELUDE}
import celery, pathlib
app = celery.Celery(broker="filesystem://")
app.conf.broker_transport_options = dict(
    data_folder_in=".", data_folder_out=".", control_folder="control", polling_interval=0.02
)
app.conf.worker_prefetch_multiplier = 0
@app.task(name="task")
def task(number):
    work("task")
    pathlib.Path(f"done-{{number}}").touch()
"""


@pytest.fixture(params=["up", "away"])
def sidecar(request, new_sidecar, backend):
    return new_sidecar(backend=backend, start=request.param == "up")


def arrived(sidecar, backend):
    """The names of the runs at the backend, once the spool is empty."""
    folder = spool_folder(sidecar.grpc)
    age_files(folder)
    if not sidecar.process:
        sidecar.start()
    until(lambda: not spool_files(folder))
    assert not sidecar.drained().losses()
    return run_names(backend.spans())


@contextmanager
def serving(sidecar, folder, app, *command):
    (folder / "app.py").write_text(app)
    env = clean_env(RUNTRACE_ENDPOINT=sidecar.grpc, HOME=str(folder), C_FORCE_ROOT="1")
    with psutil.Popen([sys.executable, "-m", *command], cwd=folder, env=env) as server:
        try:
            yield server
            server.wait(30)
        finally:
            for process in [*server.children(True), server] if server.is_running() else ():
                process.kill()


def test_sudden_deaths(sidecar, backend, run_script):
    for name, (death, status) in DEATHS.items():
        source = f"{PRELUDE}\nfor _ in range(600):\n    work('{name}')\n{death}"
        assert run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc}).returncode == status
    assert arrived(sidecar, backend) == dict.fromkeys(DEATHS, 600)


def test_a_run_that_ends_after_our_exit_hook(sidecar, backend, run_script):
    source = f"import atexit\natexit.register(lambda: work('last'))\n{PRELUDE}\nwork('first')"
    assert run_script(source, {"RUNTRACE_ENDPOINT": sidecar.grpc}).returncode == 0
    assert arrived(sidecar, backend) == {"first": 1, "last": 1}


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.backends)])
def test_uvicorn_drains_its_requests_after_sigterm(workers, sidecar, backend, tmp_path):
    port = free_port()
    flags = [f"--port={port}", f"--workers={workers}", "--lifespan=off", "--log-level=error"]
    url = f"http://127.0.0.1:{port}"
    with ThreadPoolExecutor(10) as clients:
        with serving(sidecar, tmp_path, ASGI_APP, "uvicorn", *flags, "app:app") as server:
            until(lambda: web.get(url).is_success)
            answers = [clients.submit(web.get, f"{url}/slow") for _ in range(10)]
            until(lambda: len(list(tmp_path.glob("in-flight-*"))) == 10)
            server.terminate()
            (tmp_path / "draining").touch()
    assert all(answer.result().is_success for answer in answers)
    assert arrived(sidecar, backend) == {"request": 10}


@pytest.mark.backends
def test_gunicorn_recycles_its_workers_and_is_killed(sidecar, backend, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    flags = ["--preload", "--workers=2", "--max-requests=10", f"--bind={address}"]
    with serving(sidecar, tmp_path, WSGI_APP, "gunicorn", *flags, "app:app") as server:
        for _ in range(45):
            until(lambda: web.get(f"http://{address}").is_success)
        server.suspend()
        for process in [*server.children(), server]:
            process.kill()
    assert arrived(sidecar, backend) == {"master": 1, "request": 45}


@pytest.mark.backends
def test_celery_recycles_a_child_after_each_task(sidecar, backend, tmp_path):
    flags = ["--concurrency=2", "--max-tasks-per-child=1", "--without-mingle", "--without-gossip"]
    with serving(sidecar, tmp_path, CELERY_APP, "celery", "-A", "app", "worker", *flags) as worker:
        queue_tasks = [sys.executable, "-c", "import app; [app.task.delay(n) for n in range(6)]"]
        env = clean_env(RUNTRACE_DISABLED="true")
        subprocess.run(queue_tasks, cwd=tmp_path, env=env, check=True)
        until(lambda: len(list(tmp_path.glob("done-*"))) == 6, 60)
        worker.terminate()
    assert arrived(sidecar, backend) == {"task": 6}
