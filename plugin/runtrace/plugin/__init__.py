"""What a host imports. Nothing here imports the sidecar's code."""

from runtrace.export.accounts import Stats
from runtrace.plugin.core import Plugin
from runtrace.plugin.everything import attach
from runtrace.recorder.spans import Run, Span

__all__ = ["Plugin", "Run", "Span", "Stats", "attach"]
