"""Makes each call of a function, a coroutine or a generator a run or a span."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from runtrace.plugin.reading.messages import plain
from runtrace.plugin.recording import Recorder, surroundings
from runtrace.recorder.spans import Span

F = TypeVar("F", bound=Callable[..., Any])


def span_decorator(recorder: Recorder, kind: str, name: Any) -> Any:
    """For `@plugin.tool`, `@plugin.tool()` and `@plugin.tool("name")`."""
    if callable(name):
        return span_decorator(recorder, kind, None)(name)

    def decorate(function: F) -> F:
        called = name or getattr(function, "__name__", kind)

        @contextmanager
        def block() -> Iterator[Span]:
            if under := surroundings().span:
                with under.span(called, kind=kind) as span:
                    yield span
            else:  # Every span needs a run.
                with recorder.observed_run(called, "workflow") as run:
                    with run.span(called, kind=kind) as span:
                        yield span

        return decorated(function, block, recorder, kind)

    return decorate


def decorated(function: F, start: Callable[[], Any], recorder: Recorder, subject: str) -> F:
    """`start` gives a `with` block for a span. Its content is `subject`'s input and output."""
    content = _Content(function, recorder, subject)

    def call(*args: Any, **kwargs: Any) -> Any:
        with start() as span:
            content.note_input(span, args, kwargs)
            return content.note_output(span, function(*args, **kwargs))

    async def await_it(*args: Any, **kwargs: Any) -> Any:
        with start() as span:
            content.note_input(span, args, kwargs)
            return content.note_output(span, await function(*args, **kwargs))

    def generate(*args: Any, **kwargs: Any) -> Any:
        with start() as span:
            content.note_input(span, args, kwargs)
            return content.note_output(span, (yield from function(*args, **kwargs)))

    async def generate_async(*args: Any, **kwargs: Any) -> Any:
        # There is no `yield from` for these, so what is sent or thrown is passed on by hand.
        with start() as span:
            content.note_input(span, args, kwargs)
            generator = function(*args, **kwargs)
            step = generator.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    sent = yield item
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as thrown:
                    step = generator.athrow(thrown)
                else:
                    step = generator.asend(sent)

    wrapper: Any = call
    if inspect.isasyncgenfunction(function):
        wrapper = generate_async
    elif inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.iscoroutinefunction(function):
        wrapper = await_it
    return functools.wraps(function)(wrapper)  # type: ignore[return-value]


class _Content:
    def __init__(self, function: Callable[..., Any], recorder: Recorder, subject: str) -> None:
        self._function = function
        self._recorder = recorder
        self._input, self._output = f"{subject}.input", f"{subject}.output"

    def note_input(self, span: Span, args: Any, kwargs: Any) -> None:
        if span.wants(self._input):
            self._note(span, self._input, lambda: self._by_name(args, kwargs))

    def note_output(self, span: Span, result: Any) -> Any:
        if result is not None and span.wants(self._output):
            self._note(span, self._output, lambda: result)
        return result

    def _by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        bound = inspect.signature(self._function).bind(*args, **kwargs).arguments
        return {name: value for name, value in bound.items() if name not in ("self", "cls")}

    def _note(self, span: Span, kind: str, value: Callable[[], object]) -> None:
        try:
            span.content(kind, plain(value()))
        except Exception as error:
            self._recorder.fault(error)
