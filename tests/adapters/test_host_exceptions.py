"""An exception from the host's signal handler that lands in one of our hooks reaches the host."""

import signal

import pytest

from runtrace import Span
from runtrace.plugin import openai
from tests.adapters.rigs import new_rig
from tests.adapters.rigs.script import prompt
from tests.adapters.test_clients import request


class Timeout(Exception):
    pass


@pytest.fixture(params=["model", "usage"])
def _times_out_in_a_hook(request, monkeypatch):
    def time_out(number, frame):
        raise Timeout

    before = signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr(Span, request.param, lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    yield
    signal.signal(signal.SIGUSR1, before)


# OpenAI Agents catches whatever a processor raises, and Strands runs its agent in a thread.
@pytest.mark.usefixtures("_times_out_in_a_hook")
@pytest.mark.parametrize("runtime", ["langgraph", "pydantic_ai"])
def test_through_a_runtime(stack, runtime):
    handle = (rig := new_rig(runtime)).attach(stack.plugin)
    with pytest.raises(Timeout):
        rig.run(prompt())
    handle.detach()
    assert stack.plugin.stats().open_runs == 0


@pytest.mark.usefixtures("_times_out_in_a_hook")
def test_through_a_client(stack, server, attached):
    attached(openai)
    with pytest.raises(Timeout), stack.plugin.run("mine"):
        request("chat", server, prompt())
    assert stack.plugin.current() is None
