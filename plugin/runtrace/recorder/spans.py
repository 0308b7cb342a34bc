"""Runs and spans, as a host records them.

Starting and ending a span only sets a few fields. The run encodes all its spans when it ends,
and any value that does not fit is mended then. No method raises.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import count
from time import time_ns
from types import TracebackType
from typing import Concatenate, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

from msgspec.structs import astuple

from runtrace.contract.limits import MAX_RUN_SPANS
from runtrace.contract.model import Usage
from runtrace.recorder import values
from runtrace.recorder.context import Scope, current
from runtrace.recorder.lineage import Labels, Place
from runtrace.recorder.values import STATUSES, fill, text
from runtrace.v1 import runtrace_pb2 as pb

Status = Literal["completed", "failed", "cancelled", "paused"]
P = ParamSpec("P")
S = TypeVar("S", bound="Span")

_MAX_ANNOTATIONS = 10_000


class Sink(Protocol):
    """What runs need of their plugin."""

    content: frozenset[str]

    def start(self, name: str, kind: str, parent: Place) -> "Run": ...
    def finish(self, run: "Run") -> None: ...
    def fault(self, error: Exception) -> None: ...


class Cut(NamedTuple):
    """How much of a span went with its run, which ended first."""

    at: int
    usage: Usage | None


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


def _increase(now: Usage, sent: Usage) -> Usage:
    pairs = zip(astuple(now), astuple(sent), strict=True)
    return Usage(*(total and max(total - (part or 0), 0) for total, part in pairs))


class Span(Scope):
    """A piece of work. It starts when it is made, and ends with its `with` block or `end()`."""

    _run: "Run"
    # Defaults live on the class, so that a span pays only for the fields that it uses.
    _ended_at = 0
    _status: Status = "completed"
    _code = _model = _provider = _call_id = ""
    _usage: Usage | None = None
    _first_chunk = 0.0
    _detail: pb.Detail | None = None
    _cut: Cut | None = None
    _ends_its_run = False

    def __init__(self, above: "Span", kind: str, name: str, started_at: int = 0) -> None:
        run = self._run = above._run
        if above is run and (scope := current()) is not run and isinstance(scope, Span):
            above = scope if scope._run is run else run
        number = next(run._span_numbers)
        own_id = self._id = f".{number}"
        self._parent_id = "" if above is run else above._id
        self._kind = kind
        self._name = name
        self._started_at = started_at or time_ns()
        run._spans[own_id] = self
        if run._ended_at or number > MAX_RUN_SPANS:
            self._move_to_continuation(above)

    def _move_to_continuation(self, above: "Span") -> None:
        """The run is over or full, so this span gets a small child run of its own."""
        run = self._run
        if not run._spans.pop(self._id, None):
            return  # The run ended at this very moment, and took the span with it.
        self._run = run._sink.start(run._name, "continuation", above.place())
        self._run._started_at = self._started_at
        self._id, self._parent_id, self._ends_its_run = ".0", "", True
        self._run._spans[self._id] = self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.leave()
        if error is None:
            self.end()
        else:
            self.end(error=error)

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
    def started_at(self) -> int:
        return self._started_at

    @property
    def ended(self) -> bool:
        return self._ended_at != 0

    def wants(self, kind: str) -> bool:
        """Whether the plugin allows this kind of content. Ask before you build any."""
        return kind in self._run._sink.content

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
            self._code = code

    def response(
        self,
        *,
        model: str | None = None,
        id: str | None = None,
        finish_reasons: Sequence[str] | None = None,
    ) -> None:
        """Describe a model's answer. `model` is the one that answered."""
        self.set(responseModel=model, responseId=id, finishReasons=finish_reasons)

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
        counts = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            reasoning_tokens=reasoning_tokens,
        )
        if self._ended_at and self._run._ended_at:  # All else about it has been sent.
            self._cut, self._usage = Cut(self._ended_at, self._usage), counts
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
        late = run._sink.start(run._name, "continuation", self.place()) if run._ended_at else None
        (late or run).annotate(
            "context.compacted",
            estimatedTokens=tokens_before,
            compactedTokens=tokens_after,
            removedMessages=removed_messages,
        )
        if late:
            late.end()

    def approval(self, tool: str, decision: str, *, call_id: str | None = None) -> None:
        """Note what was decided about a tool call, such as "approved" or "rejected"."""
        self.annotate("approval.resolved", toolName=tool, decision=decision, toolCallId=call_id)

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
            self._code = code
        self._ended_at = ended_at or time_ns()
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
        if self._status == "cancelled" and self._usage is self._cut.usage:
            return None
        # The part up to the run's end has been sent. Send the rest, so that no token is lost.
        rest = Span(self, self._kind, self._name)
        rest._started_at = rest._run._started_at = self._cut.at
        rest._model, rest._provider, rest._call_id = self._model, self._provider, self._call_id
        rest._detail = self._detail if self._ended_at != self._cut.at else None
        rest._usage = self._usage and _increase(self._usage, self._cut.usage or Usage())
        return rest.end(self._status, self._code)

    # Its place in the trace

    @property
    def run_id(self) -> str:
        return self._run._id

    @property
    def trace_id(self) -> str:
        """The OTLP trace id, as 32 hex digits."""
        return self.place().trace_id().hex()

    @property
    def traceparent(self) -> str:
        """A W3C header value that puts any OpenTelemetry span under this one."""
        return self.place().traceparent()

    def context(self) -> str:
        """Text to pass to `plugin.run(parent=...)` or `resumes=...`, in any process.

        It holds ids, and the session, user and tags.
        """
        return self.place().save()

    def place(self) -> Place:
        """Its ids, as a parent. Once they are handed out, its run can no longer move."""
        run = self._run
        run.is_placed = True
        return Place(run._id, self._id, run.root_id, run._continued, run.labels)

    def _mend(self) -> None:
        for field in ("_kind", "_name", "_code", "_model", "_provider", "_call_id"):
            setattr(self, field, text(getattr(self, field)))
        self._usage = self._usage and Usage(*map(values.count, astuple(self._usage)))
        if text(self._status) not in STATUSES:
            self._status, self._code = "failed", self._code or "unknown_status"
        self._status = text(self._status)  # type: ignore[assignment]


class Run(Span):
    """A run of an agent or a workflow. When it ends it is queued, with its spans."""

    ambient = ""
    """The traceparent of the OpenTelemetry span that was current when it started."""
    is_placed = False
    """Its place in a trace is final, since something outside it knows that place."""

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
        ended_at: int = 0,
    ) -> None:
        super().end(status, code, error=error, ended_at=ended_at)
        self._sink.finish(self)

    @property
    def has_parent(self) -> bool:
        """Whether it is under another run."""
        return self._parent is not None

    @property
    def continued(self) -> str:
        """The traceparent that its tree continues, or ""."""
        return self._continued

    @_contained
    def link(self, relation: str, *, traceparent: str = "", run_id: str = "") -> None:
        """Point to a span, or to the trace of a run, that is not its parent."""
        self._details().links.add(relation=relation, traceparent=traceparent, run_id=run_id)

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

    def _take_spans(self) -> list[Span]:
        # By `pop`, so that a span which another thread is just starting goes exactly one way.
        spans = self._spans
        return [span for key in list(spans) if (span := spans.pop(key, None))]
