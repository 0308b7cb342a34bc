"""Forks, and the workers of `multiprocessing`."""

import pytest

from tests.support.hosts import PRELUDE, age_files, run_names, spool_folder
from tests.support.otlp import outline
from tests.support.waiting import until


def swept(stack, expected):
    age_files(spool_folder(stack.sidecar.grpc))
    return until(lambda: run_names(stack.spans()) == expected)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_deliver_their_own_runs(method, stack, run_script):
    source = f"""{PRELUDE}
if __name__ == "__main__":
    context = multiprocessing.get_context("{method}")
    work("sent")
    assert plugin.flush()
    work("queued")
    child = context.Process(target=work, args=["process"])
    child.start()
    with context.Pool(2) as pool:  # Leaving this block terminates the workers.
        pool.map(work, ["pool"] * 10)
    child.join()
    assert child.exitcode == 0
"""
    result = run_script(source, stack.env)
    assert (result.returncode, result.stderr) == (0, "")
    assert swept(stack, {"sent": 1, "queued": 1, "process": 1, "pool": 10})


def test_forks_amid_calls_in_flight_neither_hang_double_nor_lose(stack, run_script):
    source = f"""{PRELUDE}
stop, made = threading.Event(), []
def busy():
    while not stop.is_set():
        made.append(work("parent"))
        plugin.flush()
(thread := threading.Thread(target=busy)).start()
for _ in range(40):
    if not (pid := os.fork()):
        work("child")
        os._exit(0 if plugin.flush(10) and plugin.stats().exported == 1 else 1)
    assert os.waitpid(pid, 0)[1] == 0
stop.set()
thread.join()
print(len(made))
"""
    result = run_script(source, stack.env)
    assert (result.returncode, result.stderr) == (0, "")
    assert run_names(stack.spans()) == {"parent": int(result.stdout), "child": 40}


def test_a_fork_inside_a_run_continues_its_tree(stack, run_script):
    source = f"""{PRELUDE}
with plugin.run("parent") as run, run.step("forks"):
    if pid := os.fork():
        os.waitpid(pid, 0)
        run.tool("in-parent").end()
    else:
        run.tool("in-child").end()
        work("child")
"""
    assert run_script(source, stack.env).stderr == ""
    assert outline(stack.spans()) == [
        "invoke_agent parent",
        "  step forks",
        "    execute_tool in-child",
        "    invoke_agent child",
        "      execute_tool t",
        "    execute_tool in-parent",
    ]


def test_a_pool_worker_that_is_stuck_in_native_code_still_ends(stack, run_script):
    source = f"""{PRELUDE}
import ctypes
def stuck():
    work("stuck")
    lock = ctypes.create_string_buffer(128)
    ctypes.CDLL(None).pthread_mutex_lock(lock)
    locked.set()
    ctypes.CDLL(None).pthread_mutex_lock(lock)
context = multiprocessing.get_context("fork")
locked = context.Event()
with context.Pool(1) as pool:
    pool.apply_async(stuck)
    locked.wait()
"""
    assert run_script(source, stack.env, timeout=30).returncode == 0
    assert swept(stack, {"stuck": 1})


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_our_threads_import_nothing(scheme, new_sidecar, tls, run_script):
    """A child that is forked amid an import inherits half a module, or a lock that is held."""
    flags = ["--tls-cert", tls.cert, "--tls-key", tls.key] if scheme == "https" else []
    port = new_sidecar(*flags).grpc.rpartition(":")[2]
    source = f"""
import sys, threading
class Watcher:
    def find_spec(self, name, *_):
        if threading.current_thread() is not threading.main_thread():
            print(name)
sys.meta_path.insert(0, Watcher())
{PRELUDE}
import runtrace.export.open_runs
runtrace.export.open_runs.PART_SECONDS = 0
plugin.run("open").annotate("a", b=[1])
plugin.export({{}})
work("a")
plugin.flush()
assert plugin.stats().exported == 1
"""
    env = {"RUNTRACE_ENDPOINT": f"{scheme}://localhost:{port}"}
    result = run_script(source, env | ({"RUNTRACE_CA_FILE": str(tls.ca)} if flags else {}))
    assert (result.returncode, result.stdout) == (0, "")
