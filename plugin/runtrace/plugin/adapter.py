"""What the runtime adapters share. An adapter only maps a runtime's hooks onto the recorder."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from types import FrameType
from typing import Any, ClassVar, Protocol, Self, TypeVar, cast

from runtrace.plugin.core import Plugin
from runtrace.plugin.pauses import Pauses
from runtrace.plugin.recording import Recorder, finders, own_block
from runtrace.plugin.tracker import Tracker
from runtrace.recorder.spans import Span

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


def callers(limit: int) -> Iterator[FrameType]:
    """The frames that led here, nearest first, for what no hook of a runtime tells."""
    frame = sys._getframe(1).f_back  # noqa: SLF001
    for _ in range(limit):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


_attached: dict[type, Any] = {}
"""The latest adapter of each class."""
covered_scopes: set[str] = set()
"""Of the OpenTelemetry instrumentations that report work which an adapter records."""
call_finders: list[Callable[[], bool]] = []
"""Like `Adapter.is_in_model_call`, for what observes a runtime without being attached."""


def is_in_observed_call(but: "Adapter | None" = None) -> bool:
    """Whether the calling code is inside a model call that is recorded already."""
    if _is_an_open_call(own_block()) or any(find() for find in call_finders):
        return True
    for each in list(_attached.values()):
        if each.active and each is not but and each.is_in_model_call():
            return True
    return False


def _is_an_open_call(span: Span | None) -> bool:
    return span is not None and span.kind == "model" and not span.ended


class Adapter:
    """Observes one runtime for the whole process. This is the handle that `attach` returns."""

    covers: ClassVar[tuple[str, ...]] = ()
    """The scopes of OpenTelemetry instrumentations that report the same work."""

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
        known: Self | None = _attached.get(cls)
        if known and known.active and known.plugin is plugin and known.settings == settings:
            return known
        if known:
            known.detach()
        adapter = cls(plugin, settings)
        adapter.hook_in(*settings)
        _attached[cls] = adapter
        finders.append(adapter.current)
        covered_scopes.update(cls.covers)
        return adapter

    def detach(self) -> None:
        """Stop observing. Runs that are under way end as `cancelled`, with code `detached`."""
        if self.active:
            self.active = False
            finders.remove(self.current)
            covered_scopes.difference_update(self.covers)
            self.hook_out()
            self.tracker.abandon("detached")

    def current(self) -> Span | None:
        """Our span for the work that the runtime says the calling code is in."""
        return self.tracker.span_of(self.current_key())

    def is_in_model_call(self) -> bool:
        """Whether the calling code is in a model call that it records."""
        return _is_an_open_call(self.current())

    # What each adapter gives

    def hook_in(self, *settings: Any) -> None:
        raise NotImplementedError

    def hook_out(self) -> None:
        raise NotImplementedError

    def current_key(self) -> object:
        """The runtime's id for the work that the calling code is in."""
        raise NotImplementedError
