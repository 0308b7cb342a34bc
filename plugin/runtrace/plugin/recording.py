"""Starts runs, for a plugin's users and for its adapters."""

from collections.abc import Callable

from msgspec import Struct

from runtrace.export.hub import Hub
from runtrace.recorder import context
from runtrace.recorder.lineage import NO_LABELS, Labelled, Labels, Place
from runtrace.recorder.otel import ambient_traceparent
from runtrace.recorder.parents import choose_parent
from runtrace.recorder.spans import Run, Span

finders: list[Callable[[], Span | None]] = []
"""The adapters' ways to find the current span, for runtimes that keep their own context."""


class Surroundings(Struct, gc=False):
    span: Span | None
    labels: Labels


def surroundings() -> Surroundings:
    """The innermost span and labels around the calling code."""
    span, labels, scope = None, None, context.current()
    while scope and not (span and labels):
        if isinstance(scope, Span):
            span = span or scope
            labels = labels or (scope.labels if isinstance(scope, Run) else None)
        elif isinstance(scope, Labelled):
            labels = labels or scope.labels
        scope = scope.outer
    for find in finders:
        if (found := find()) and not (span and span.started_at > found.started_at):
            span = found
    return Surroundings(span, labels or (span.run.labels if span else NO_LABELS))


def own_block() -> Span | None:
    """The innermost span whose `with` block the calling code is in."""
    scope = context.current()
    while scope:
        if isinstance(scope, Span):
            return scope
        scope = scope.outer
    return None


def nearer(reported: Span | None, enclosing: Span | None) -> Span | None:
    """The parent that a runtime reports, unless the host has since opened a span inside it."""
    if not (reported and enclosing) or reported is enclosing:
        return reported or enclosing
    same_tree = enclosing.run.root_id == reported.run.root_id
    return enclosing if same_tree and enclosing.started_at > reported.started_at else reported


class Recorder:
    """With the public methods of `Run` and `Span`, this is all that an adapter may use."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def fault(self, error: Exception) -> None:
        """Count an error of our own that was kept from the host."""
        self._hub.fault(error)

    @property
    def enabled(self) -> bool:
        return self._hub.enabled

    def wants(self, kind: str) -> bool:
        return kind in self._hub.content

    def drain(self, timeout: float) -> None:
        """Wait for the queue. The host's next `flush` still hears of any loss."""
        self._hub.wait(timeout)

    def observed_run(
        self,
        name: str,
        kind: str,
        under: Span | None = None,
        *,
        ambient: str | None = None,
        started_at: int = 0,
    ) -> Run:
        """Start a run that a runtime reports.

        Args:
            under: The parent, as far as the runtime knows.
            ambient: The traceparent of the OpenTelemetry span around it. Default: the current one.
            started_at: Unix nanoseconds. Default: now.
        """
        around = surroundings()
        around.span = nearer(under, around.span)
        run = self.start_run(name, kind, around, ambient=ambient)
        if started_at:
            run.update(started_at=started_at)
        return run

    def start_run(
        self,
        name: str,
        kind: str,
        around: Surroundings,
        *,
        parent: Span | str | None = None,
        resumes: Span | str | None = None,
        traceparent: str = "",
        ambient: str | None = None,
        labels: Labels | None = None,
        run_id: str = "",
    ) -> Run:
        if ambient is None:
            ambient = ambient_traceparent()
        paused = _place(resumes) if resumes else None
        chosen = choose_parent(
            given=_place(parent) if parent else None,
            resumes=paused,
            traceparent=traceparent,
            enclosing=around.span.place() if around.span and not parent else None,
            ambient=ambient,
        )
        inherited = around.labels
        if chosen.parent and inherited is not chosen.parent.labels:
            inherited = inherited.under(chosen.parent.labels)
        labels = labels.under(inherited) if labels else inherited
        run = self._hub.start(name, kind, chosen.parent, chosen.continued, labels, run_id)
        try:
            if paused:
                run.link("resumes", traceparent=paused.traceparent())
                run.set(pauseKey=paused.run_id)
            if ambient:
                run.ambient = ambient
                nearest = parent or around.span
                is_known = isinstance(nearest, Span) and nearest.run.ambient == ambient
                if ambient != chosen.continued and not is_known:
                    run.link("ambient", traceparent=ambient)
        except BaseException:  # From a signal handler: the host never gets this run.
            self._hub.discard(run)
            raise
        return run


def _place(given: Span | str) -> Place:
    return given.place() if isinstance(given, Span) else Place.load(given)
