"""The plugin's public face."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from runtrace.contract.addresses import DEFAULT_GRPC
from runtrace.contract.content import content_kinds
from runtrace.contract.ids import parse_traceparent
from runtrace.contract.limits import MIB
from runtrace.export.queue import Limits, Stats
from runtrace.export.transport import Target
from runtrace.plugin.hub import Hub
from runtrace.recorder import context
from runtrace.recorder.lineage import (
    NO_LABELS,
    Labelled,
    Labels,
    Place,
    Session,
    ambient_traceparent,
)
from runtrace.recorder.spans import Run, Span
from runtrace.recorder.values import text
from runtrace.v1.runtrace_pb2 import RunTrace

finders: list[Callable[[], Span | None]] = []
"""The adapters' ways to find the current span, for runtimes that keep their own context."""


class Plugin:
    """Records runs and queues them for the sidecar, which need not be up yet.

    Only the constructor raises: ValueError, for an option out of range.

    Args:
        endpoint: The sidecar's gRPC address: HOST:PORT, https://HOST:PORT or unix:PATH.
            Default: RUNTRACE_ENDPOINT, else 127.0.0.1:4327.
        service: `service.name`. Default: OTEL_SERVICE_NAME, else the sidecar's.
        token: The sidecar's --token. Default: RUNTRACE_TOKEN.
        ca_file: A PEM file to verify the sidecar with; turns TLS on. Default: RUNTRACE_CA_FILE.
        content: The kinds of content that may leave the host, or True for all.
        max_queued: How many unsent runs are held. Past it, the newest is dropped and counted.
        max_queued_bytes: The same bound in encoded bytes.
        concurrency: How many calls to the sidecar may be in flight.
        timeout: The deadline of each call, in seconds. A call that misses it is tried again.
        retained_failures: How many of the latest losses `stats().failures` keeps.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        service: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | None = None,
        content: bool | str | Iterable[str] = False,
        max_queued: int = 100_000,
        max_queued_bytes: int = 64 * MIB,
        concurrency: int = 2,
        timeout: float = 10,
        retained_failures: int = 100,
    ) -> None:
        if min(max_queued, max_queued_bytes, concurrency, timeout, retained_failures + 1) <= 0:
            raise ValueError(
                "max_queued, max_queued_bytes, concurrency and timeout must be above 0, "
                "and retained_failures at least 0"
            )
        env = os.environ.get
        target = Target(
            endpoint or env("RUNTRACE_ENDPOINT") or DEFAULT_GRPC,
            min(timeout, 86_400),
            (token or env("RUNTRACE_TOKEN", "")).strip(),
            ca_file or env("RUNTRACE_CA_FILE"),
        )
        self._hub = Hub(
            target,
            Limits(max_queued, max_queued_bytes, concurrency, retained_failures),
            text(service or env("OTEL_SERVICE_NAME")),
            content_kinds(content),
            enabled=env("RUNTRACE_DISABLED", "").strip().lower() != "true",
        )

    def run(
        self,
        name: str,
        *,
        kind: str = "agent",
        parent: Span | str | None = None,
        resumes: Span | str | None = None,
        traceparent: str | None = None,
        session: str | None = None,
        user: str | None = None,
        tags: Mapping[str, object] | None = None,
        run_id: str | None = None,
    ) -> Run:
        """Start a run. It ends with its `with` block, or with `end()`.

        Its parent is the first of: `parent`, the run that it `resumes`, `traceparent`, the
        enclosing run or span, and the current OpenTelemetry span.

        Args:
            name: The agent's or workflow's name. It becomes a metric label, so keep it steady.
            kind: "agent", "workflow" or "team".
            parent: A run or span, or the text from its `context()`.
            resumes: The same, for the paused run that this one carries on.
            traceparent: A W3C header value. An invalid one is ignored.
            session: The conversation's id. This, `user` and `tags` pass down to child runs.
            run_id: A globally unique id, if you have one.
        """
        try:
            given = Labels.of(session, user, tags) if session or user or tags else None
            return self._start(
                name, kind, parent, ambient_traceparent(), resumes, traceparent, given, run_id
            )
        except Exception as error:  # Such as a saved context that is not one of ours.
            self._hub.fault(error)
            return self._hub.start(name, kind, None)

    def _start(
        self,
        name: str,
        kind: str,
        parent: Span | str | None,
        ambient: str,
        resumes: Span | str | None = None,
        traceparent: str | None = None,
        given: Labels | None = None,
        run_id: str | None = None,
        *,
        or_nearer: bool = False,
    ) -> Run:
        """With `or_nearer`, a span that the host opened inside `parent` takes its place."""
        enclosing, labels = _surroundings()
        nearest = parent or enclosing
        if or_nearer and enclosing and isinstance(parent, Span):
            same_tree = enclosing._run._root_id == parent._run._root_id
            if same_tree and enclosing._started_at > parent._started_at:
                nearest = enclosing
        above, continued = _place(nearest) if nearest else None, ambient
        if traceparent and not parent and parse_traceparent(text(traceparent)):
            above, continued = None, text(traceparent)
        paused = _place(resumes) if resumes else None
        if paused and not (parent or (above and above.root_run_id == paused.root_run_id)):
            above = paused
        if above and labels is not above.labels:
            labels = labels.under(above.labels)
        if given:
            labels = given.under(labels)
        run = self._hub.start(name, kind, above, continued, labels, text(run_id) if run_id else "")
        if paused:
            run._link("resumes", paused.traceparent())
        if ambient:
            run._ambient = ambient
            if ambient not in (run._continued, isinstance(nearest, Span) and nearest._run._ambient):
                run._link("ambient", ambient)
        return run

    def session(
        self,
        session: str | None = None,
        *,
        user: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> Session:
        """A `with` block that gives every run inside it a session, a user and tags."""
        try:
            labels = Labels.of(session, user, tags)
        except Exception as error:
            self._hub.fault(error)
            labels = NO_LABELS
        return Session(lambda: labels.under(_surroundings()[1]))

    def current(self) -> Span | None:
        """The innermost run or span around the calling code."""
        return _surroundings()[0]

    def export(self, trace: RunTrace | Mapping[str, Any]) -> None:
        """Queue a finished run: a RunTrace message, or a mapping in its JSON form."""
        self._hub.export(trace)

    def flush(self, timeout: float | None = 5) -> bool:
        """Send at once, and wait at most `timeout` seconds.

        True only if nothing is left and nothing was lost since the last flush.
        """
        return self._hub.queue.flush(timeout)

    async def aflush(self, timeout: float | None = 5) -> bool:  # noqa: ASYNC109
        """`flush` for asyncio: the event loop keeps running meanwhile."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        # Its own thread, since the loop's may all be busy for longer than the timeout.
        pool = ThreadPoolExecutor(1, "runtrace-flush")
        flushed = asyncio.wrap_future(pool.submit(self.flush, timeout))
        pool.shutdown(wait=False)
        return await flushed

    def shutdown(self, timeout: float | None = 5) -> bool:
        """Cancel open runs, flush, and stop. What is left then is dropped, and logged.

        The interpreter's exit does this too.
        """
        return self._hub.shutdown(timeout)

    def stats(self) -> Stats:
        return self._hub.queue.stats()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Frameworks copy the configs and agents that hold a plugin.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()


def _surroundings() -> tuple[Span | None, Labels]:
    span, scope = None, context.current()
    labels = None
    while scope and not (span and labels):
        if isinstance(scope, Span):
            span = span or scope
            labels = labels or (scope._labels if isinstance(scope, Run) else None)
        elif isinstance(scope, Labelled):
            labels = labels or scope.labels
        scope = scope._outer
    for find in finders:
        if (found := find()) and not (span and span._started_at > found._started_at):
            span = found
    return span, labels or (span._run._labels if span else NO_LABELS)


def _place(given: Span | str) -> Place:
    return given._place() if isinstance(given, Span) else Place.load(given)
