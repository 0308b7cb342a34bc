"""Remembers a runtime's open work, between the hook that starts it and the hook that ends it.

All of it is bounded, since a runtime may never say that something ended.
"""

import sys
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from runtrace.recorder import otel
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.spans import Run, Span

if TYPE_CHECKING:
    from runtrace.recorder.otel_context import Enclosure

V = TypeVar("V")
S = TypeVar("S", bound=Span)


class Bounded(dict[Any, V], Generic[V]):
    """Forgets its oldest entry when full."""

    def __init__(self, limit: int = 50_000) -> None:
        self._limit = limit

    def keep(self, key: object, value: V) -> V:
        self[key] = value
        if len(self) > self._limit:
            try:
                del self[next(iter(self))]
            except (RuntimeError, KeyError) as error:  # Another thread got there first.
                reraise_if_hosts(error)
        return value


class Work:
    """One of a runtime's own units of work. What starts inside it goes under `span`.

    That is the span of the work above, if any, until this work gets one of its own.
    """

    owns_span = False
    _holder: Run | None = None
    _enclosure: "Enclosure | None" = None

    def __init__(self, above: Self | None) -> None:
        self.above = above
        self.span: Span | None = above.span if above else None
        self._handling = sys.exception()

    def own(self, span: S) -> S:
        self.span, self.owns_span = span, True
        return span

    def hold(self, run: Run) -> Run:
        """Work outside any run gets one that is there only to hold it."""
        self._holder = run
        return run

    def end(self, span: Span) -> None:
        span.end()
        if self._holder:
            self._holder.end(span.status, span.code)

    def make_current(self) -> None:
        """Make `span` OpenTelemetry's current one, until `leave`."""
        if self.span:
            self._enclosure = otel.make_current(self.span)

    def leave(self) -> None:
        if self._enclosure is not None:
            self._enclosure.leave()

    def raised(self) -> BaseException | None:
        """The exception that is unwinding the caller, unless it was being handled at the start."""
        error = sys.exception()
        return None if error is self._handling else error

    def abandon(self, code: str) -> None:
        if self.span:
            self.span.run.end("cancelled", code)


W = TypeVar("W", bound=Work)


class Tracker(Bounded[W]):
    """Open work, by the runtime's id for it."""

    def span_of(self, key: object) -> Span | None:
        work = self.get(key)
        return work.span if work else None

    def abandon(self, code: str) -> None:
        """Forget all work, and end its runs as `cancelled`."""
        works = list(self.values())
        self.clear()
        for work in works:
            work.abandon(code)
