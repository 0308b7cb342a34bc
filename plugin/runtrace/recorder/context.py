"""Tracks which `with` block the running code is in.

A context variable does it for threads and tasks. A generator, though, shares its consumer's
context, so a block that it leaves open at a `yield` would enclose the consumer's own work. Such
a block is tied to the generator's frame, and counts only while that frame is not at a `yield`.
"""

import contextlib
import sys
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Self

from runtrace.recorder import otel
from runtrace.recorder.frames import is_working, reaches_its_try

if TYPE_CHECKING:
    from runtrace.recorder.otel_context import Enclosure

_GENERATOR_FLAGS = 0x20 | 0x200  # inspect.CO_GENERATOR and CO_ASYNC_GENERATOR
_CONTEXTLIB = vars(contextlib)

_entered: ContextVar["Scope | None"] = ContextVar("runtrace_scope", default=None)
_in_generators: dict[FrameType, "Scope"] = {}


class Scope:
    outer: "Scope | None" = None
    _previous: "Scope | None" = None
    _frame: FrameType | None = None
    _in_generator = False
    _was_entered = False
    _is_a_span = False
    _enclosure: "Enclosure | None" = None
    """While it is current in OpenTelemetry."""

    @reaches_its_try
    def __enter__(self, depth: int = 1) -> Self:
        try:
            if self._was_entered:  # It keeps its first place, or the chain of scopes could loop.
                _entered.set(self)
                return self
            self._was_entered = True
            outer = self._previous = _entered.get()
            if _in_generators or (outer and outer._in_generator):
                outer = current()
            self.outer = outer
            frame = sys._getframe(depth)
            if frame.f_code.co_flags & _GENERATOR_FLAGS or frame.f_globals is _CONTEXTLIB:
                self._tie_to_generator(frame)
            _entered.set(self)
            if otel.API in sys.modules and self._is_a_span:
                self._enclosure = otel.make_current(self)  # type: ignore[arg-type]
        except BaseException as interruption:  # The block will never run, so nothing else ends it.
            self.__exit__(type(interruption), interruption, None)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.leave()

    def _tie_to_generator(self, frame: FrameType | None) -> None:
        # @contextmanager and ExitStack leave a block open on purpose, for their caller.
        while frame and (frame.f_globals is _CONTEXTLIB or _is_context_manager(frame)):
            frame = frame.f_back
        if frame and frame.f_code.co_flags & _GENERATOR_FLAGS:
            self._frame, self._in_generator, self._previous = frame, True, self.outer
            _in_generators[frame] = self

    def set_aside(self, aside: bool) -> None:
        """While set aside, an open block encloses nothing, like a generator's at a `yield`."""
        self._in_generator = aside

    def encloses(self) -> bool:
        return not self._in_generator or bool(self._frame and is_working(self._frame))

    def leave(self, unwinding: bool = False) -> None:
        """An exception that is `unwinding` may have kept inner blocks from being left."""
        if (enclosure := self._enclosure) is not None:
            enclosure.leave(lingers=not self._in_generator, unwinding=unwinding)
            self._enclosure = None
        # The block may be left from another task, whose context is not ours to change.
        top = _entered.get()
        while top is not self and top and (unwinding or top._in_generator):
            top = top.outer
        if top is self:
            _entered.set(self._previous)
        self._previous = None
        if frame := self._frame:
            self._frame = None
            if self.outer and self.outer._frame is frame:
                _in_generators[frame] = self.outer
            else:
                _in_generators.pop(frame, None)
        # A task that outlives this block learns nothing from more of its kind, and a job that
        # schedules its next round inside one must not keep every earlier round alive.
        while type(outer := self.outer) is type(self) and outer and not self._in_generator:
            self.outer = outer.outer


def current() -> Scope | None:
    scope = _entered.get()
    while scope and scope._in_generator and not scope.encloses():
        scope = scope.outer
    if _in_generators:
        # A generator can be resumed in a context that never saw its block.
        frame: FrameType | None = sys._getframe(1)
        while frame and frame not in _in_generators:
            frame = frame.f_back
        if frame and (own := _in_generators.get(frame)) and not _is_within(scope, own):
            return own
    return scope


def _is_within(scope: Scope | None, outer: Scope) -> bool:
    while scope and scope is not outer:
        scope = scope.outer
    return scope is outer


def _is_context_manager(frame: FrameType) -> bool:
    caller = frame.f_back
    return bool(
        frame.f_code.co_flags & _GENERATOR_FLAGS and caller and caller.f_globals is _CONTEXTLIB
    )
