"""Runs and spans, as a host records them.

Starting and ending a span only sets a few fields. The run encodes all its spans when it ends,
and any value that does not fit is mended then. No method raises.
"""

import functools
from collections.abc import Callable
from itertools import count
from time import time_ns
from types import TracebackType
from typing import Concatenate, Literal, ParamSpec, Protocol, TypeVar

from runtrace.contract.limits import MAX_RUN_SPANS
from runtrace.recorder import values
from runtrace.recorder.context import Scope, current
from runtrace.recorder.lineage import Labels, Place
from runtrace.recorder.values import STATUSES, fill, text
from runtrace.v1 import runtrace_pb2 as pb

Status = Literal["completed", "failed", "cancelled", "paused"]
Counts = tuple[int | None, ...]
P = ParamSpec("P")
S = TypeVar("S", bound="Span")

_MAX_ANNOTATIONS = 10_000


class Sink(Protocol):
    """What runs need of their plugin."""

    content: frozenset[str]

    def start(self, name: str, kind: str, parent: Place) -> "Run": ...
    def finish(self, run: "Run") -> None: ...
    def fault(self, error: Exception) -> None: ...


def _contained(method: Callable[Concatenate[S, P], None]) -> Callable[Concatenate[S, P], None]:
    @functools.wraps(method)
    def contained(span: S, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(span, *args, **kwargs)
        except Exception as error:
            span._run._sink.fault(error)

    return contained


def outcome_of(error: BaseException) -> tuple[Status, str]:
    """The status and code of work that `error` ended."""
    name = type(error).__name__
    if isinstance(error, SystemExit):
        return ("failed", name) if error.code else ("completed", "")
    failed = isinstance(error, Exception | BaseExceptionGroup) and name != "CancelledError"
    return ("failed", name) if failed else ("cancelled", "")


class Span(Scope):
    """A piece of work. It starts when it is made, and ends with its `with` block or `end()`."""

    _run: "Run"
    # Defaults live on the class, so that a span pays only for the fields that it uses.
    _ended_at = 0
    _status: Status = "completed"
    _code = _model = _provider = _call_id = ""
    _usage: Counts | None = None
    _first_chunk = 0.0
    _detail: pb.Detail | None = None
    _cut: "tuple[int, Counts | None] | None" = None
    _ends_its_run = False

    def __init__(self, above: "Span", kind: str, name: str) -> None:
        run = self._run = above._run
        if above is run and (scope := current()) is not run and isinstance(scope, Span):
            above = scope if scope._run is run else run
        number = next(run._span_numbers)
        own_id = self._id = f".{number}"
        self._parent_id = "" if above is run else above._id
        self._kind = kind
        self._name = name
        self._started_at = time_ns()
        run._spans[own_id] = self
        if run._ended_at or number > MAX_RUN_SPANS:
            self._move_to_continuation(above)

    def _move_to_continuation(self, above: "Span") -> None:
        """The run is over or full, so this span gets a small child run of its own."""
        run = self._run
        if not run._spans.pop(self._id, None):
            return  # The run ended at this very moment, and took the span with it.
        self._run = run._sink.start(run._name, "continuation", above._place())
        self._run._started_at = self._started_at
        self._id, self._parent_id, self._ends_its_run = ".0", "", True
        self._run._spans[self._id] = self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave()
        if error is None:
            self.end()
        else:
            self.end(error=error)

    # Starting work inside this span

    def step(self, name: str) -> "Span":
        """A step of a workflow. A run that starts inside it becomes its child."""
        return Span(self, "step", name)

    def model(self, model: str | None = None, *, provider: str | None = None) -> "Span":
        """One call of a model."""
        span = Span(self, "model", "")
        span._model, span._provider = model, provider  # type: ignore[assignment]
        return span

    def tool(self, name: str, *, call_id: str | None = None, attempt: int | None = None) -> "Span":
        """One attempt at a tool call. Attempts share the `call_id`."""
        span = Span(self, "tool", name)
        span._call_id = call_id  # type: ignore[assignment]
        if attempt is not None:
            span.set(attempt=attempt)
        return span

    def span(self, name: str, *, kind: str = "") -> "Span":
        """Any other work, such as `kind="memory"`."""
        return Span(self, kind, name)

    # Describing it

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
    ) -> None:
        """Input includes cache reads and writes, and output includes reasoning.

        Leave out what was not reported. A later call replaces an earlier one.
        """
        counts = (
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
            reasoning_tokens,
        )
        if self._ended_at and self._run._ended_at:  # All else about it has been sent.
            self._cut, self._usage = (self._ended_at, self._usage), counts
            self._end_late()
        else:
            self._usage = counts

    @_contained
    def cost(self, amount: float, currency: str = "USD") -> None:
        self._details().cost.CopyFrom(pb.Cost(amount=float(amount), currency=text(currency)))

    def first_chunk(self) -> None:
        """Note that a streamed model call has begun to answer. Only the first call counts."""
        self._first_chunk = self._first_chunk or max(time_ns() - self._started_at, 1) / 1e9

    @_contained
    def set(self, /, **attributes: object) -> None:
        """Add attributes. Only known metadata and what the sidecar allows is exported."""
        target = self._details().attributes
        for key, value in values.admitted(attributes, self._run._sink.content):
            fill(target[key], value)

    @_contained
    def annotate(self, name: str, /, **attributes: object) -> None:
        """Note something that happened just now. It becomes a span event."""
        notes = self._details().annotations
        if len(notes) >= _MAX_ANNOTATIONS:
            raise OverflowError
        target = notes.add(name=text(name), timestamp=time_ns()).attributes
        for key, value in values.admitted(attributes, self._run._sink.content, name):
            fill(target[key], value)

    @_contained
    def content(self, kind: str, value: object) -> None:
        """Attach a prompt or an output. It is not even read unless the plugin allows the kind."""
        if kind in self._run._sink.content:
            fill(self._details().content.add(kind=kind).value, value)

    def compacted(
        self,
        *,
        tokens_before: int | None = None,
        tokens_after: int | None = None,
        removed_messages: int | None = None,
    ) -> None:
        """Note that the run's context was compacted. Leave out the sizes that you do not know."""
        run = self._run
        late = run._sink.start(run._name, "continuation", self._place()) if run._ended_at else None
        (late or run).annotate(
            "context.compacted",
            estimatedTokens=tokens_before,
            compactedTokens=tokens_after,
            removedMessages=removed_messages,
        )
        if late:
            late.end()

    def _details(self) -> pb.Detail:
        if self._detail is None:
            self._detail = pb.Detail()
        return self._detail

    # Ending it

    def pause(self, reason: str = "approval") -> None:
        """End as `paused`. Resume with `plugin.run(name, resumes=saved)`; see `context`."""
        self.annotate("run.paused", reason=reason)
        self._status = "paused"

    def fail(self, code: str = "") -> None:
        """End as `failed` although nothing is raised. `code` is a short cause, not a message."""
        self._status, self._code = "failed", code

    def end(
        self,
        status: Status | None = None,
        code: str | None = None,
        *,
        error: BaseException | None = None,
    ) -> None:
        """End now, for callbacks that cannot use `with`. Ending twice does nothing."""
        if self._ended_at:
            return
        if error is not None:
            self._note_error(error)
        if status is not None:
            self._status = status
        if code is not None:
            self._code = code
        self._ended_at = time_ns()
        if self._cut or self._ends_its_run:
            self._end_late()

    @_contained
    def _note_error(self, error: BaseException) -> None:
        # Code that pauses often raises to unwind; that is no failure.
        if self._status != "paused":
            self._status, self._code = outcome_of(error)
        if self._status == "failed" and "error.message" in self._run._sink.content:
            self.content("error.message", str(error))

    @_contained
    def _end_late(self) -> None:
        if not self._cut:
            return self._run.end()
        if self._status == "cancelled" and self._usage is self._cut[1]:
            return None
        # The part up to the run's end has been sent. Send the rest, so that no token is lost.
        rest = Span(self, self._kind, self._name)
        rest._started_at = rest._run._started_at = self._cut[0]
        rest._model, rest._provider, rest._call_id = self._model, self._provider, self._call_id
        rest._detail = self._detail if self._ended_at != self._cut[0] else None
        rest._usage = self._usage and tuple(
            now and max(now - (sent or 0), 0)
            for now, sent in zip(self._usage, self._cut[1] or (0,) * 5, strict=True)
        )
        return rest.end(self._status, self._code)

    # Its place in the trace

    @property
    def run_id(self) -> str:
        return self._run._id

    @property
    def trace_id(self) -> str:
        """The OTLP trace id, as 32 hex digits."""
        return self._place().trace_id().hex()

    @property
    def traceparent(self) -> str:
        """A W3C header value that puts any OpenTelemetry span under this one."""
        return self._place().traceparent()

    def context(self) -> str:
        """Text to pass to `plugin.run(parent=...)` or `resumes=...`, in any process.

        It holds ids, and the session, user and tags.
        """
        return self._place().save()

    def _place(self) -> Place:
        run = self._run
        return Place(run._id, self._id, run._root_id, run._continued, run._labels)

    def _mend(self) -> None:
        for field in ("_kind", "_name", "_code", "_model", "_provider", "_call_id"):
            setattr(self, field, text(getattr(self, field)))
        self._usage = self._usage and tuple(map(values.count, self._usage))
        if text(self._status) not in STATUSES:
            self._status, self._code = "failed", self._code or "unknown_status"
        self._status = text(self._status)  # type: ignore[assignment]


class Run(Span):
    """A run of an agent or a workflow. When it ends it is queued, with its spans."""

    _ambient = ""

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
        self._root_id = parent.root_run_id if parent else run_id
        self._continued = parent.continued if parent else continued
        self._labels = labels
        self._spans: dict[str, Span] = {}
        self._span_numbers: count[int] = count(1)
        self._started_at = time_ns()

    @property
    def _run(self) -> "Run":  # type: ignore[override]
        # Not a field: a run that referred to itself would wait for the garbage collector.
        return self

    def end(
        self,
        status: Status | None = None,
        code: str | None = None,
        *,
        error: BaseException | None = None,
    ) -> None:
        super().end(status, code, error=error)
        self._sink.finish(self)

    def _link(self, relation: str, traceparent: str) -> None:
        self._details().links.add(relation=relation, traceparent=traceparent)

    def _default_session(self, session: object) -> None:
        if session is not None and not self._labels.session:
            self._labels = self._labels._replace(session=text(session))

    def _move(self, parent: Place | None, root_id: str) -> None:
        """Put a run that has no child run yet under `parent`, or else in the trace of `root_id`."""
        left, self._parent = self._continued, parent
        self._root_id, self._continued = parent[2:4] if parent else (text(root_id), "")
        if parent:
            self._labels = self._labels.under(parent.labels)
        if left and left != self._continued:
            self._link("ambient", left)

    def _take_spans(self) -> list[Span]:
        # By `pop`, so that a span which another thread is just starting goes exactly one way.
        spans = self._spans
        return [span for key in list(spans) if (span := spans.pop(key, None))]
