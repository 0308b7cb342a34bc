"""Gets one handler called for every chain and graph in the process. Importing this hooks in."""

from typing import Any

import langgraph.callbacks
from langchain_core.tracers.context import register_configure_hook


class _Slot:
    """Stands in for the hook's context variable, whose value would not reach existing threads."""

    handler: Any = None

    def get(self) -> Any:
        return self.handler


def _hear_graph_events() -> None:
    """LangGraph tells of a static breakpoint only to the handlers in a call's own config.

    It has no hook for the whole process, so we wrap the private function that collects them. If
    that is gone, a breakpoint reads as `completed`, and a test fails.
    """
    collect = getattr(langgraph.callbacks, "_configure_graph_callbacks", None)
    if not collect:
        return

    def collect_with_ours(*arguments: Any, **options: Any) -> Any:
        manager = collect(*arguments, **options)
        if slot.handler:
            manager.add_handler(slot.handler, inherit=False)
        return manager

    langgraph.callbacks._configure_graph_callbacks = collect_with_ours  # noqa: SLF001


slot = _Slot()
register_configure_hook(slot, True)  # type: ignore[arg-type]
_hear_graph_events()
