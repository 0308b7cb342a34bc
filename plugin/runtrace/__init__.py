"""One connected trace for each tree of agent runs, with no silent loss and no leaked content."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtrace.plugin import Plugin, Run, Span, Stats, attach

__all__ = ["Plugin", "Run", "Span", "Stats", "attach"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Lazy, so that the commands do not pay for the plugin's imports.
    if name not in __all__:
        raise AttributeError(f"module 'runtrace' has no attribute {name!r}")
    import runtrace.plugin

    return getattr(runtrace.plugin, name)
