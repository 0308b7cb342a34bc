"""Makes our spans current in OpenTelemetry. `otel.py` imports this once the host has the API.

- The host keeps its sampling decision, and what it writes to the current span reaches its own.
- Our context holds the host's entries unchanged, and differs only in what `get` and `copy` give.
- It steps aside by itself. A generator at a `yield`, or a callback in another task, cannot take
  it off, so it shows the span beneath it whenever ours does not enclose the calling code.
"""

import functools
import os
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, get_current

from runtrace.contract import ids

if TYPE_CHECKING:
    from runtrace.recorder.spans import Span

KEEPS_OUR_CONTEXT = os.environ.get("OTEL_PYTHON_CONTEXT") in (None, "contextvars_context")
"""Another vendor's store of contexts converts what it is given, so ours could not step aside."""
[_SPAN_KEY] = trace.set_span_in_context(trace.INVALID_SPAN, Context())


class _StandIn(trace.NonRecordingSpan):
    """Has our span's ids. All else goes to the host's span, which would have been current."""

    def __init__(self, ours: "Span", hosts: trace.Span) -> None:
        self.ours = ours
        self.hosts = hosts
        self._ids: trace.SpanContext | None = None

    def get_span_context(self) -> trace.SpanContext:
        """Worked out only on demand, since an id that has been read is final."""
        if self._ids is None:
            place, above = self.ours.place(), self.hosts.get_span_context()
            trace_id = _trace_id(place.root_run_id, place.continued)
            own_id = int.from_bytes(ids.span_id(place.run_id, place.span_id))
            flags = above.trace_flags if above.is_valid else _root_flags(trace_id, self.ours.kind)
            state = above.trace_state if above.trace_id == trace_id else None
            self._ids = trace.SpanContext(trace_id, own_id, False, flags, state)
        return self._ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self.hosts, name)

    def __repr__(self) -> str:
        return f"<runtrace {self.ours.kind} in place of {self.hosts!r}>"


def _forwarded(name: str) -> property:
    return property(lambda stand_in: getattr(stand_in.hosts, name))


for _name in trace.Span.__abstractmethods__ - {"get_span_context"} | {"add_link"}:
    setattr(_StandIn, _name, _forwarded(_name))


@functools.lru_cache(maxsize=1024)
def _trace_id(root_run_id: str, continued: str) -> int:
    """Cached, since some runtimes read the ids of every span."""
    return int.from_bytes(ids.trace_id(root_run_id, ids.parse_traceparent(continued)))


def _root_flags(trace_id: int, name: str) -> trace.TraceFlags:
    """Under no span of the host's, its sampler decides, as it would have for a root of its own."""
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    keeps = not sampler or sampler.should_sample(Context(), trace_id, name).decision.is_sampled()
    return trace.TraceFlags(trace.TraceFlags.SAMPLED if keeps else trace.TraceFlags.DEFAULT)


def host_span(context: Context | None = None) -> trace.Span:
    """The span that would be current if none of ours were."""
    span: Any = dict.get(get_current() if context is None else context, _SPAN_KEY)
    return span.hosts if type(span) is _StandIn else span or trace.INVALID_SPAN


class Enclosure(Context):
    """The context while one of our spans is current. Making one makes it the current context."""

    _stand_in: trace.Span | None = None
    _is_gone = False

    def __init__(self, span: "Span") -> None:
        previous = get_current()
        while type(previous) is Enclosure and previous._is_gone:
            previous = previous._previous
        dict.__init__(self, previous)
        self._span = span
        self._previous: Context = previous
        attach(self)

    def leave(self, *, lingers: bool = False, unwinding: bool = False) -> None:
        """If it `lingers`, the tasks that it started stay under its span.

        An exception that is `unwinding` may have kept inner ones from being left.
        """
        top = get_current()
        while type(top) is Enclosure and top is not self and (unwinding or top._is_gone):
            top = top._previous
        if top is self:
            attach(self._previous)  # Not `detach`, whose token is good only in one task.
        if top is self and lingers:
            self._previous = _NOTHING
        else:
            self._is_gone = True

    def get(self, key: str, default: Any = None) -> Any:
        if key != _SPAN_KEY:
            return dict.get(self, key, default)
        context: Context = self
        while type(context) is Enclosure:
            if not context._is_gone and context._span.encloses():
                return context._shown()
            context = context._previous
        return context.get(key, default)

    def _shown(self) -> trace.Span:
        if self._stand_in is None:
            hosts = host_span(self)
            theirs = hosts.get_span_context()
            # Our run is not in a trace that the host dropped, so that trace goes on without us.
            dropped = theirs.is_valid and not theirs.trace_flags.sampled
            self._stand_in = hosts if dropped else _StandIn(self._span, hosts)
        return self._stand_in

    def copy(self) -> dict[str, object]:
        return {**self, _SPAN_KEY: self.get(_SPAN_KEY)}


_NOTHING = Context()
