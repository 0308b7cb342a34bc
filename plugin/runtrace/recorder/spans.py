"""Runs and spans, as a host records them.

Starting and ending a span only sets a few fields, and takes no lock. A run holds its spans until
they are sent (see `parts`), and any value that does not fit is mended then. No method raises.
"""

import os
from collections.abc import Callable
from itertools import count
from time import time_ns
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from runtrace.contract import ids
from runtrace.contract.content import CODE
from runtrace.contract.model import Cost, Link, Usage
from runtrace.recorder import totals
from runtrace.recorder.context import current
from runtrace.recorder.described import Described, contained
from runtrace.recorder.frames import reaches_its_try
from runtrace.recorder.host_safety import locked
from runtrace.recorder.lineage import Labels, Place
from runtrace.recorder.outcomes import Status, outcome_of
from runtrace.recorder.sink import Sink
from runtrace.recorder.values import text

if TYPE_CHECKING:
    from runtrace.recorder.parts import Handover

F = TypeVar("F", bound=Callable[..., Any])

PART_SPANS = 1000
"""When a run holds this many, those that have ended go at once."""


def _random_id() -> str:
    """For what comes after a run's end, when a forked child may be adding spans too."""
    return f".{os.urandom(8).hex()}"


class Span(Described):
    """A piece of work. It starts when it is made, and ends with its `with` block or `end()`."""

    _is_a_span = True
    _status: Status = "completed"
    _code = _model = _provider = _call_id = ""
    _is_addendum = False
    _addendum_id = ""
    _keeps_id = False
    """Its id has been handed out."""
    _sent_for_child = ""
    """The `childRunId` whose id it was sent under, instead of its own."""

    def __init__(self, above: "Span", kind: str, name: str, started_at: int = 0) -> None:
        run = self._run = above._run
        if above is run and (scope := current()) is not run and isinstance(scope, Span):
            above = scope if scope._run is run else run
        if len(run._spans) >= run._pile_limit:
            run._sink.send(run)
        is_late = run._ended_at
        own_id = self._id = _random_id() if is_late else f".{next(run._span_numbers)}"
        self._parent_id = "" if above is run or above._sent_for_child else above._id
        self._kind = kind
        self._name = name
        self._started_at = started_at or time_ns()
        run._spans[own_id] = self
        run._has_changed = True
        if run._ended_at:
            run._sink.follow(run)

    @reaches_its_try
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self.leave()
                self.end()
            else:
                self.leave(unwinding=True)
                self.end(error=error)
        except BaseException:  # From a signal handler, which must not leave it open.
            self.leave()
            self.end(error=error)
            raise

    # What it is so far. Times are Unix nanoseconds.

    @property
    def run(self) -> "Run":
        """The run that it belongs to. A run's is itself."""
        return self._run

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def status(self) -> Status:
        """How it ended, or will end unless something else is said."""
        return self._status

    @property
    def code(self) -> str:
        return self._code

    @property
    def started_at(self) -> int:
        return self._started_at

    @property
    def ended(self) -> bool:
        return self._ended_at != 0

    # Starting work inside this span, now or at `started_at`

    def step(self, name: str) -> "Span":
        """A step of a workflow. A run that starts inside it becomes its child."""
        return Span(self, "step", name)

    def model(
        self, model: str | None = None, *, provider: str | None = None, started_at: int = 0
    ) -> "Span":
        """One call of a model."""
        span = Span(self, "model", "", started_at)
        span._model, span._provider = model, provider  # type: ignore[assignment]
        return span

    def tool(
        self,
        name: str,
        *,
        call_id: str | None = None,
        attempt: int | None = None,
        started_at: int = 0,
    ) -> "Span":
        """One attempt at a tool call. Attempts share the `call_id`."""
        span = Span(self, "tool", name, started_at)
        span._call_id = call_id  # type: ignore[assignment]
        if attempt is not None:
            span.set(attempt=attempt)
        return span

    def span(self, name: str, *, kind: str = "", started_at: int = 0) -> "Span":
        """Any other work, such as `kind="memory"`."""
        return Span(self, kind, name, started_at)

    # Describing it

    def update(
        self,
        *,
        name: str | None = None,
        model: str | None = None,
        provider: str | None = None,
        call_id: str | None = None,
        started_at: int | None = None,
        time_to_first_chunk: float | None = None,
        status: Status | None = None,
        code: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        """Say what was not known at the start. None changes nothing, nor does a call after the end.

        `model` is the one that was asked for. `status`, `code` and `error` set how it will end.
        """
        if self._ended_at:
            return
        if name is not None:
            self._name = name
        if model is not None:
            self._model = model
        if provider is not None:
            self._provider = provider
        if call_id is not None:
            self._call_id = call_id
        if started_at is not None:
            self._started_at = started_at
        if time_to_first_chunk is not None:
            self._first_chunk = time_to_first_chunk
        if error is not None:
            self._note_error(error)
        if status is not None:
            self._status = status
        if code is not None:
            self._note_code(code)
        self._run._has_changed = True

    # Ending it

    def pause(self, reason: str = "approval") -> None:
        """End as `paused`. Resume with `plugin.run(name, resumes=saved)`; see `context`.

        Text that is not like a code is content, of the kind `pause.reason`.
        """
        self.annotate("run.paused", reason=reason)
        self._status = "paused"
        if self is self._run:
            self.set(pauseKey=self._id)

    def fail(self, code: str = "") -> None:
        """End as `failed` although nothing is raised. `code` is a short cause, such as "timeout".

        Text that is not like a code is content, of the kind `error.message`.
        """
        self._status, self._code = "failed", ""
        self._note_code(code)

    def end(
        self,
        status: Status | None = None,
        code: str | None = None,
        *,
        error: BaseException | None = None,
        ended_at: int = 0,
    ) -> None:
        """End now or at `ended_at`, for callbacks that cannot use `with`. Only the first counts."""
        if self._ended_at:
            return
        if error is not None:
            self._note_error(error)
        if status is not None:
            self._status = status
        if code is not None:
            self._note_code(code)
        self._ended_at = ended_at or time_ns()
        try:
            if self._run._ended_at:
                self._end_after_run()
        except BaseException:  # From a signal handler, which may be about to end the process.
            self._run._sink.send(self._run)
            raise

    @contained
    def _note_code(self, code: object) -> None:
        said = text(code)
        if not said or CODE.fullmatch(said):
            self._code = said
        else:
            self.content("error.message", code)

    @contained
    def _note_error(self, error: BaseException) -> None:
        # Code that pauses often raises to unwind; that is no failure.
        if self._status != "paused":
            self._status, self._code = outcome_of(error)
        if self._status == "failed" and "error.message" in self._run._sink.content:
            self.content("error.message", str(error))

    @contained
    def _end_after_run(self) -> None:
        run = self._run
        with locked():
            is_as_sent = self._status == run._status_of_cut_spans() and not self._code
            has_news = not is_as_sent or run._status == "completed"
            if self._cut_at and (has_news or self._addendum_id in run._spans):
                rest = self._addendum()
                rest._started_at, rest._ended_at = self._cut_at, self._ended_at
                rest._status, rest._code = self._status, self._code
        run._sink.send(run)

    @property
    def _is_sent(self) -> bool:
        return self._id not in self._run._spans

    def _addendum(self, currency: str | None = None) -> "Span":
        spans = self._run._spans
        waiting = spans.get(self._addendum_id)
        if waiting and not (currency and waiting._cost and waiting._cost.currency != currency):
            return waiting
        addendum = _Addendum(self)
        self._addendum_id = addendum._id
        spans[addendum._id] = addendum
        return addendum

    # Its place in the trace

    @property
    def run_id(self) -> str:
        return self._run._id

    @property
    def trace_id(self) -> str:
        """The OTLP trace id, as 32 hex digits."""
        return self._run.place().trace_id().hex()

    @property
    def traceparent(self) -> str:
        """A W3C header value that puts any OpenTelemetry span under this one."""
        place = self.place()
        if child := self._sent_for_child:
            return str(ids.TraceParent(place.trace_id(), ids.slot_span_id(child), ids.SAMPLED))
        return place.traceparent()

    def context(self) -> str:
        """Text to pass to `plugin.run(parent=...)` or `resumes=...`, in any process.

        It holds ids, and the session, user and tags.
        """
        return self.place().save()

    def place(self) -> Place:
        """Its ids, as a parent. Once they are handed out, its run can no longer move."""
        run = self._run
        run.is_placed = True
        self._keeps_id = True
        with locked():  # It may be on its way out at this very moment.
            own_id = run._id if self._sent_for_child else self._id
        return Place(run._id, own_id, run.root_id, run._continued, run.labels)


class _Addendum(Span):
    """Adds to a span or a run that has been sent."""

    _is_addendum = True

    def __init__(self, to: Span) -> None:
        self._run = to._run
        self._id = _random_id()
        self._parent_id = "" if to is to._run or to._sent_for_child else to._id
        self._kind, self._name = to._kind, to._name
        self._model, self._provider, self._call_id = to._model, to._provider, to._call_id
        self._started_at = self._ended_at = time_ns()


class Run(Span):
    """A run of an agent or a workflow. A short one is sent whole, and a long one in parts."""

    ambient = ""
    """The traceparent of the OpenTelemetry span that was current when it started."""
    is_placed = False
    """Its place in a trace is final, since something outside it knows that place."""

    as_decorator: Callable[["Run", Any], Any]
    """Set by the plugin that started it."""

    _links: tuple[Link, ...] = ()
    # How far its sending has got. See `parts`.
    _piled_bytes = _last_part = 0
    _has_sent_ending = _has_queued_parts = _has_cut_spans = _is_sending = False
    _handover: "Handover | None" = None

    def __init__(
        self,
        sink: Sink,
        run_id: str,
        name: str,
        kind: str,
        parent: Place | None,
        continued: str,
        labels: Labels,
    ) -> None:
        self._sink = sink
        self._id = run_id
        self._name = name
        self._kind = kind
        self._parent = parent
        self.root_id = parent.root_run_id if parent else run_id
        self._continued = parent.continued if parent else continued
        self.labels = labels
        self._spans: dict[str, Span] = {}
        self._span_numbers: count[int] = count(1)
        self._sent_usage: list[Usage] = []
        self._sent_costs: list[Cost] = []
        self._has_changed: bool = True
        self._pile_limit: int = PART_SPANS
        self._started_at = time_ns()

    @property
    def _run(self) -> "Run":  # type: ignore[override]
        # Not a field: a run that referred to itself would wait for the garbage collector.
        return self

    def __call__(self, function: F) -> F:
        """`@plugin.run(...)`: this run is dropped, and each call of `function` is one like it."""
        return self.as_decorator(self, function)  # type: ignore[no-any-return]

    def leave(self, unwinding: bool = False) -> None:
        Span.leave(self, unwinding)
        if not self._in_generator:  # A task that outlives it finds all that it needs here.
            self.outer = None

    @property
    def _is_sent(self) -> bool:
        return self._has_sent_ending

    def _end_after_run(self) -> None:
        self._sink.send(self)

    def _status_of_cut_spans(self) -> Status:
        return "paused" if self._status == "paused" else "cancelled"

    def _gate_kind(self) -> None:
        return None

    def _counted_usage(self) -> Usage:
        """Its usage and cost are roll-ups, which count only beyond those of its spans."""
        waiting = [span._usage for span in list(self._spans.values()) if span._kind == "model"]
        return totals.total_usage([*self._sent_usage, *waiting])

    def _counted_costs(self) -> list[Cost | None]:
        return [*self._sent_costs, *[span._cost for span in list(self._spans.values())]]

    @property
    def has_parent(self) -> bool:
        """Whether it is under another run."""
        return self._parent is not None

    @property
    def continued(self) -> str:
        """The traceparent that its tree continues, or ""."""
        return self._continued

    @contained
    def link(self, relation: str, *, traceparent: str = "", run_id: str = "") -> None:
        """Point to a span, or to the trace of a run, that is not its parent."""
        self._links += (Link(text(relation), text(traceparent), text(run_id)),)

    def default_session(self, session: object) -> None:
        """Take the runtime's id for the conversation, unless the host has given one."""
        if session is not None and not self.labels.session:
            self.labels = self.labels._replace(session=text(session))

    def move(self, to: Place | str) -> None:
        """Go under another parent, or be a root in the trace that follows from a key.

        A runtime may show only after a run's start that it resumes another. A run that
        `is_placed` stays where it is.
        """
        if self.is_placed:
            return
        left = self._continued
        if isinstance(to, Place):
            self._parent, self.root_id, self._continued = to, to.root_run_id, to.continued
            self.labels = self.labels.under(to.labels)
        else:
            self._parent, self.root_id, self._continued = None, text(to), ""
        if left and left != self._continued:
            self.link("ambient", traceparent=left)
