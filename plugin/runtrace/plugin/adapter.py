"""What the runtime adapters share. An adapter only maps a runtime's hooks onto the recorder."""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

from runtrace.plugin import core
from runtrace.plugin.core import Plugin
from runtrace.recorder.lineage import Place, ambient_traceparent
from runtrace.recorder.spans import Run, Span

Hook = TypeVar("Hook", bound=Callable[..., Any])
V = TypeVar("V")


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
    plugin: Plugin
    active: bool


class Tracked(dict[Any, V], Generic[V]):
    """Forgets its oldest entry when full, since a runtime may never say that something ended."""

    def __init__(self, limit: int = 50_000) -> None:
        self._limit = limit

    def keep(self, key: object, value: V) -> V:
        self[key] = value
        if len(self) > self._limit:
            with suppress(RuntimeError, KeyError):  # Another thread got there first.
                del self[next(iter(self))]
        return value


def contained(hook: Hook) -> Hook:
    """A hook whose own fault is counted, and never reaches the host."""

    @functools.wraps(hook)
    def safe(adapter: Observer, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return hook(adapter, *args, **kwargs) if adapter.active else None
        except Exception as error:
            adapter.plugin._hub.fault(error)
            return None

    return cast(Hook, safe)


def raised_since(earlier: BaseException | None) -> BaseException | None:
    """The exception that is unwinding the caller, unless it was already being handled earlier."""
    error = sys.exception()
    return None if error is earlier else error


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
        self.places = Tracked[Place](10_000)

    def note(self, run: Run, key: str) -> None:
        place = self.places.keep(key, run._place())
        if (place.root_run_id, place.continued) != (key, ""):
            run._details().links.add(relation="may_resume_in", run_id=key)

    def resume(self, run: Run, key: str) -> None:
        """Call before `run` has a child run."""
        paused = self.places.pop(key, None)
        if paused:
            run._link("resumes", paused.traceparent())
        if not run._parent:
            run._move(paused, key)


class Adapter:
    """Observes one runtime for the whole process. This is the handle that `attach` returns."""

    _attached: ClassVar[dict[object, Any]] = {}

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.active = True
        self._pauses = Pauses()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def attach(cls, plugin: Plugin, *settings: object) -> Self:
        """The same call again changes nothing. Another one replaces the first."""
        known: tuple[object, Self] | None = cls._attached.get(cls)
        if known and known[1].active and known[0] == (plugin, settings):
            return known[1]
        if known:
            known[1].detach()
        adapter = cls(plugin)
        adapter._hook_in(*settings)
        cls._attached[cls] = ((plugin, settings), adapter)
        core.finders.append(adapter._current)
        return adapter

    def detach(self) -> None:
        """Stop observing. Runs that are under way end as `cancelled`, with code `detached`."""
        if self.active:
            self.active = False
            core.finders.remove(self._current)
            for span in self._hook_out():
                span._run.end("cancelled", "detached")

    def _new_run(self, name: str, kind: str, parent: Span | None) -> Run:
        return self.plugin._start(name, kind, parent, ambient_traceparent(), or_nearer=True)

    def _hook_in(self, *settings: Any) -> None:
        raise NotImplementedError

    def _hook_out(self) -> list[Span]:
        """Also forgets the open spans, and returns them."""
        raise NotImplementedError

    def _current(self) -> Span | None:
        """Our span for the work that the runtime says the calling code is in."""
        raise NotImplementedError
