"""What the runtime adapters share. An adapter only maps a runtime's hooks onto the recorder."""

import functools
import re
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, Protocol, Self, TypeVar, cast

from runtrace.plugin.core import Plugin
from runtrace.plugin.recording import Recorder, finders
from runtrace.plugin.tracker import Bounded, Tracker
from runtrace.recorder.lineage import Place
from runtrace.recorder.spans import Run, Span

Hook = TypeVar("Hook", bound=Callable[..., Any])


def require(distribution: str, oldest: str, extra: str) -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    try:
        found = version(distribution)
    except PackageNotFoundError:
        found = None
    if not found or numbers(found) < numbers(oldest):
        raise ImportError(
            f"this runtrace adapter needs {distribution} {oldest} or later, and "
            f"{found or 'none'} is installed; install runtrace-sidecar with its [{extra}] extra"
        )


class Observer(Protocol):
    recorder: Recorder
    active: bool


def contained(hook: Hook) -> Hook:
    """A hook whose own fault is counted, and never reaches the host."""

    @functools.wraps(hook)
    def safe(adapter: Observer, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return hook(adapter, *args, **kwargs) if adapter.active else None
        except Exception as error:
            adapter.recorder.fault(error)
            return None

    return cast(Hook, safe)


def report_usage(
    call: Span, inputs: Any, outputs: Any, read: Any = 0, written: Any = 0, reasoning: Any = 0
) -> None:
    """For runtimes that write 0 where the provider reported nothing."""
    if inputs or outputs:
        call.usage(
            input_tokens=inputs,
            output_tokens=outputs,
            cache_read_tokens=read or None,
            cache_write_tokens=written or None,
            reasoning_tokens=reasoning or None,
        )


class Pauses:
    """Joins a resumed run to the paused one, by a key that the runtime's saved state carries.

    Another process cannot find the paused run's trace from that key. So it starts a trace that
    follows from the key, and the paused run links ahead to it.
    """

    def __init__(self) -> None:
        self._places = Bounded[Place](10_000)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def note(self, run: Run, key: str) -> None:
        place = self._places.keep(key, run.place())
        if place.root_run_id != key or place.continued:
            run.link("may_resume_in", run_id=key)

    def resume(self, run: Run, key: str) -> None:
        """Call as early as can be: a run whose place is final only gets the link."""
        paused = self._places.pop(key, None)
        if paused:
            run.link("resumes", traceparent=paused.traceparent())
        if not run.has_parent:
            run.move(paused or key)


class Adapter:
    """Observes one runtime for the whole process. This is the handle that `attach` returns."""

    _attached: ClassVar[dict[type, Any]] = {}

    def __init__(self, plugin: Plugin, settings: tuple[object, ...] = ()) -> None:
        self.plugin = plugin
        self.settings = settings
        self.recorder = plugin.recorder
        self.active = True
        self.tracker = Tracker[Any]()
        self.pauses = Pauses()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def attach(cls, plugin: Plugin, *settings: object) -> Self:
        """The same call again changes nothing. Another one replaces the first."""
        known: Self | None = cls._attached.get(cls)
        if known and known.active and known.plugin is plugin and known.settings == settings:
            return known
        if known:
            known.detach()
        adapter = cls(plugin, settings)
        adapter.hook_in(*settings)
        cls._attached[cls] = adapter
        finders.append(adapter.current)
        return adapter

    def detach(self) -> None:
        """Stop observing. Runs that are under way end as `cancelled`, with code `detached`."""
        if self.active:
            self.active = False
            finders.remove(self.current)
            self.hook_out()
            self.tracker.abandon("detached")

    def current(self) -> Span | None:
        """Our span for the work that the runtime says the calling code is in."""
        return self.tracker.span_of(self.current_key())

    # What each adapter gives

    def hook_in(self, *settings: Any) -> None:
        raise NotImplementedError

    def hook_out(self) -> None:
        raise NotImplementedError

    def current_key(self) -> object:
        """The runtime's id for the work that the calling code is in."""
        raise NotImplementedError
