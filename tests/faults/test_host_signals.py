"""The host's signal handlers run, raise and flush in the middle of the plugin's code."""

import json

import pytest

from tests.support.hosts import PRELUDE, run_names

HANDLERS = {
    "a function": "def handler(number, frame):\n    fire()",
    "one that deletes its arguments": "def handler(number, frame):\n    del number, frame; fire()",
    "one that resets itself": "def handler(*_):\n    signal.signal(14, signal.SIG_IGN); fire()",
}
INTERRUPTED = f"""{PRELUDE}
import contextvars, json, random
from runtrace.plugin.adapter import contained
from runtrace.recorder import context

(paused := plugin.run("paused")).end("paused")

class Adapter:
    recorder, active = plugin.recorder, True
    @contained
    def hook(self, run):
        run.tool("hooked").end()

def fire():
    global fired
    fired = True
    raise ERROR

def until_fired():
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00002, 0.0004))
    while not fired:
        with plugin.session("s"), plugin.run("a", resumes=paused) as run, run.model("m") as call:
            call.set(step=1, other=[1])
            Adapter().hook(run)
        call.usage(input_tokens=1)
        plugin.export({{"runId": run.run_id + "x", "agentName": "x", "status": "completed",
            "startedAt": "2027-01-02T09:00:00Z", "endedAt": "2027-01-02T09:00:01Z"}})
        plugin.flush(0)

def one_round():
    try:
        until_fired()
    except ERROR:
        return context.current() and "still current"
    return "swallowed"
"""
ROUNDS = """
outcomes = []
for _ in range(1000):
    fired, open_runs = False, plugin.stats().open_runs
    outcome = contextvars.copy_context().run(one_round)
    outcomes.append(outcome or (plugin.stats().open_runs > open_runs and "left open"))
plugin.flush(20)
print(json.dumps([outcomes, plugin.flush(20), vars(plugin.stats())]), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("error", "handler"),
    [
        ("KeyboardInterrupt", "a function"),
        ("TimeoutError", "one that deletes its arguments"),
        ("RuntimeError", "one that resets itself"),
    ],
)
def test_a_handlers_exception_reaches_the_host_and_corrupts_nothing(
    error, handler, stack, run_script
):
    result = run_script(f"ERROR = {error}\n{INTERRUPTED}\n{HANDLERS[handler]}\n{ROUNDS}", stack.env)
    assert result.stderr == ""
    outcomes, is_flushed, stats = json.loads(result.stdout)
    assert set(outcomes) == {False}
    assert is_flushed
    assert [stats[key] for key in ("failed", "dropped", "queued", "active", "errors")] == [0] * 5
    spans = stack.spans()
    assert run_names(span for span in spans if "late" not in span.name).total() == stats["exported"]
    assert len({span.id for span in spans}) == len(spans)


def test_a_handler_may_end_runs_and_flush(stack, run_script):
    source = f"""{PRELUDE}
flushed, made = [], 0
def handler(*_):
    work("handler")
    flushed.append(plugin.flush(10))
    if len(flushed) < 100:
        signal.setitimer(signal.ITIMER_REAL, 0.0003)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.0003)
while len(flushed) < 100:
    work("loop")
    made += 1
assert all(flushed) and plugin.flush(10)
assert (plugin.stats().exported, plugin.stats().errors) == (made + 100, 0)
print(made)
"""
    result = run_script(source, stack.env)
    assert result.stderr == ""
    assert run_names(stack.spans()) == {"handler": 100, "loop": int(result.stdout)}


def test_the_plugin_takes_no_signal(stack, run_script):
    source = f"""{PRELUDE}
def check():
    work("a")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
    # Were it not blocked on our threads too, one of them would take it, and the process would die.
    assert plugin.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    return signal.sigwait([signal.SIGUSR1]).name
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(check).get(20))
"""
    assert run_script(source, stack.env).stdout == "SIGUSR1\n"
