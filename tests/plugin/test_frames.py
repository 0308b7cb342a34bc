"""Needs only the standard library and pytest, so that it can run on any Python."""

import sys
import types

from runtrace.recorder import context, frames


@types.coroutine
def suspension():
    yield


def test_this_python_is_known():
    assert frames.KNOWS_BYTECODE, "check `is_working` on this Python, then raise its limit"


def test_a_generator_works_only_while_it_runs():
    def inner():
        yield frames.is_working(sys._getframe())

    def outer():
        yield frames.is_working(sys._getframe())
        yield from inner()

    for _ in range(100):  # Python rewrites the bytecode of code that runs often.
        generator = outer()
        for while_running in generator:
            assert (while_running, frames.is_working(generator.gi_frame)) == (True, False)


def test_an_async_generator_works_at_an_await_but_not_at_a_yield():
    async def stream():
        await suspension()
        yield

    for _ in range(100):
        generator = stream()
        step = anext(generator)
        next(step)
        assert frames.is_working(generator.ag_frame)
        assert list(step) == []
        assert not frames.is_working(generator.ag_frame)


def test_on_an_unknown_python_a_block_encloses_its_own_calls_and_not_its_consumer(monkeypatch):
    monkeypatch.setattr(frames, "KNOWS_BYTECODE", False)

    def stream():
        scope = context.Scope().__enter__()
        yield context.current() is scope
        yield context.current() is scope
        scope.leave()

    assert [(inside, context.current()) for inside in stream()] == [(True, None)] * 2
