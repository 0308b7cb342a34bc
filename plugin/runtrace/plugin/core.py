"""The plugin's public face."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, overload

from runtrace.contract.addresses import DEFAULT_GRPC
from runtrace.contract.content import content_kinds
from runtrace.contract.limits import MIB
from runtrace.export.accounts import Stats
from runtrace.export.exporter import Settings
from runtrace.export.hub import Hub
from runtrace.export.queue import Limits
from runtrace.export.transport import Target
from runtrace.plugin.decorators import F, decorated, span_decorator
from runtrace.plugin.recording import Recorder, surroundings
from runtrace.recorder import otel
from runtrace.recorder.lineage import NO_LABELS, Labels, Session
from runtrace.recorder.sink import Deployment
from runtrace.recorder.spans import Run, Span
from runtrace.recorder.values import text
from runtrace.v1.runtrace_pb2 import RunTrace


class Plugin:
    """Records runs and queues them for the sidecar, which need not be up yet.

    Only the constructor raises, for an option out of range, and a decorator that is misused.

    Args:
        endpoint: The sidecar's gRPC address: HOST:PORT, https://HOST:PORT or unix:PATH.
            Default: RUNTRACE_ENDPOINT, else 127.0.0.1:4327.
        service: `service.name`. Default: OTEL_SERVICE_NAME, else that of the host's OpenTelemetry
            resource, else the sidecar's.
        version: `service.version`. Default: that of the host's OpenTelemetry resource.
        environment: `deployment.environment.name`, with the same default.
        token: The sidecar's --token. Default: RUNTRACE_TOKEN.
        ca_file: A PEM file to verify the sidecar with; turns TLS on. Default: RUNTRACE_CA_FILE.
        content: The kinds of content that may leave the host, or True for all.
        redact: Given each text in content, returns what to send instead. Keys and bearer tokens
            are masked already.
        spool_dir: Where ended runs wait on disk, or False for nowhere. Default:
            RUNTRACE_SPOOL_DIR, else the folder that the sidecar sweeps by default.
        max_queued: How many unsent runs are held. Past it, the newest is dropped and counted.
        max_queued_bytes: The same bound in encoded bytes. It bounds the spool too.
        concurrency: How many calls to the sidecar may be in flight.
        timeout: The deadline of each call, in seconds. A call that misses it is tried again.
        retained_failures: How many of the latest losses `stats().failures` keeps.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        service: str | None = None,
        *,
        version: str | None = None,
        environment: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
        content: bool | str | Iterable[str] = False,
        redact: Callable[[str], str] | None = None,
        spool_dir: str | os.PathLike[str] | bool | None = None,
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
        if not (redact is None or callable(redact)):
            raise ValueError("redact must be a function from text to text")
        env, resource = os.environ.get, otel.host_resource().get
        target = Target(
            endpoint or env("RUNTRACE_ENDPOINT") or DEFAULT_GRPC,
            min(timeout, 86_400),
            (token or env("RUNTRACE_TOKEN", "")).strip(),
            ca_file or env("RUNTRACE_CA_FILE"),
        )
        if spool_dir in (None, ""):
            named = env("RUNTRACE_SPOOL_DIR", "").strip()
            spool_dir = named.lower() != "false" and (named or True)
        folder = target.prepare()
        settings = Settings(
            target,
            text(service or env("OTEL_SERVICE_NAME") or resource("service.name")),
            Limits(max_queued, max_queued_bytes, concurrency),
            spool_name=folder if spool_dir else "",
            spool_root=None if isinstance(spool_dir, bool | None) else Path(spool_dir).absolute(),
        )
        enabled = env("RUNTRACE_DISABLED", "").strip().lower() != "true"
        environment = environment or resource("deployment.environment.name")
        deployment = Deployment(
            text(version or resource("service.version")),
            text(environment or resource("deployment.environment")),
        )
        self._hub = Hub(
            settings,
            content_kinds(content),
            retained_failures,
            enabled,
            redact=redact,
            deployment=deployment,
        )

    @cached_property
    def recorder(self) -> Recorder:
        """For adapters."""
        return Recorder(self._hub)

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

        As a decorator, it makes each call of a function, a coroutine or a generator a run.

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
        if type(name) is not str and callable(name):  # As a decorator, with no arguments.
            return self.run(getattr(name, "__name__", "run"))(name)  # type: ignore[return-value]
        try:
            run = self.recorder.start_run(
                name,
                kind,
                surroundings(),
                parent=parent,
                resumes=resumes,
                traceparent=text(traceparent) if traceparent else "",
                labels=Labels.of(session, user, tags) if session or user or tags else None,
                run_id=text(run_id) if run_id else "",
            )
        except Exception as error:  # Such as a saved context that is not one of ours.
            self._hub.fault(error)
            run = self._hub.start(name, kind, None)
        is_one_run = parent is not None or resumes is not None or run_id is not None
        has_fixed_place = is_one_run or traceparent is not None

        def as_decorator(unused: Run, function: F) -> F:
            self._hub.discard(unused)
            if has_fixed_place:
                raise TypeError(
                    "as a decorator, run takes no parent, resumes, traceparent or run_id"
                )
            start = partial(self.run, name, kind=kind, session=session, user=user, tags=tags)
            return decorated(function, start, self.recorder, "run")

        run.as_decorator = as_decorator
        return run

    @overload
    def tool(self, name: F) -> F: ...
    @overload
    def tool(self, name: str | None = None) -> Callable[[F], F]: ...
    def tool(self, name: object = None) -> Any:
        """Decorate a function, a coroutine or a generator: each call is a tool's span.

        It goes under the enclosing run or span. The default name is the function's.
        """
        return span_decorator(self.recorder, "tool", name)

    @overload
    def step(self, name: F) -> F: ...
    @overload
    def step(self, name: str | None = None) -> Callable[[F], F]: ...
    def step(self, name: object = None) -> Any:
        """Like `tool`, for a step of a workflow."""
        return span_decorator(self.recorder, "step", name)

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
        return Session(lambda: labels.under(surroundings().labels))

    def current(self) -> Span | None:
        """The innermost run or span around the calling code."""
        return surroundings().span

    def export(self, trace: RunTrace | Mapping[str, Any]) -> None:
        """Queue a finished run: a RunTrace message, or a mapping in its JSON form."""
        self._hub.export(trace)

    def flush(self, timeout: float | None = 5) -> bool:
        """Send at once, and wait at most `timeout` seconds.

        True only if all that ended before the call has arrived, and nothing was lost since the
        last flush.
        """
        return self._hub.flush(timeout)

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
        """Cancel open runs, flush, and stop. What is left stays in the spool, or is dropped.

        The interpreter's exit does this too.
        """
        return self._hub.shutdown(timeout)

    def stats(self) -> Stats:
        return self._hub.stats()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Frameworks copy the configs and agents that hold a plugin.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
