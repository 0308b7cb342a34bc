"""Remembers a runtime's open work, between the hook that starts it and the hook that ends it.

All of it is bounded, since a runtime may never say that something ended.
"""

import sys
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from runtrace.recorder.spans import Span

V = TypeVar("V")
S = TypeVar("S", bound=Span)


class Bounded(dict[Any, V], Generic[V]):
    """Forgets its oldest entry when full."""

    def __init__(self, limit: int = 50_000) -> None:
        self._limit = limit

    def keep(self, key: object, value: V) -> V:
        self[key] = value
        if len(self) > self._limit:
            with suppress(RuntimeError, KeyError):  # Another thread got there first.
                del self[next(iter(self))]
        return value


class Work:
    """One of a runtime's own units of work. What starts inside it goes under `span`.

    That is the span of the work above, if any, until this work gets one of its own.
    """

    owns_span = False

    def __init__(self, above: Self | None) -> None:
        self.above = above
        self.span: Span | None = above.span if above else None
        self._handling = sys.exception()

    def own(self, span: S) -> S:
        self.span, self.owns_span = span, True
        return span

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
