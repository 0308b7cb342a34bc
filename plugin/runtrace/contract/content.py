"""The kinds of content. Each must pass the plugin's gate and, separately, the sidecar's."""

import re
from collections.abc import Iterable

CONTENT_KINDS = {
    "run.input": "input.value",
    "run.output": "output.value",
    "model.input": "input.value",
    "model.output": "output.value",
    "tool.input": "gen_ai.tool.call.arguments",
    "tool.output": "gen_ai.tool.call.result",
    "error.message": "runtrace.content.error_message",
    "expectedOutput": "runtrace.content.expected_output",
    "constraints": "runtrace.content.constraints",
    "handoff.reason": "runtrace.content.handoff_reason",
    "pause.reason": "runtrace.content.pause_reason",
}
"""Each kind, with the attribute that it is exported as."""

HANDOFF = "team.handoff.created"

# Attributes that hold free text, each with its kind. Fevex writes them even when its own content
# option is off. A pause's reason is content only if it is not like a code.
FREE_TEXT = {"expectedOutput": "expectedOutput", "constraints": "constraints"}
FREE_TEXT_BY_ANNOTATION = {
    HANDOFF: FREE_TEXT | {"reason": "handoff.reason"},
    **dict.fromkeys(
        ("run.paused", "workflow.run.paused", "team.run.paused"),
        FREE_TEXT | {"reason": "pause.reason"},
    ),
}

CODE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,63}")
"""Text that matches in full is like a code. Other text may quote what a person wrote."""


def is_code(value: object) -> bool:
    return isinstance(value, str) and bool(CODE.fullmatch(value))


def free_text_in(annotation: str) -> dict[str, str]:
    return FREE_TEXT_BY_ANNOTATION.get(annotation, FREE_TEXT)


def content_kinds(chosen: bool | str | Iterable[str]) -> frozenset[str]:
    """The kinds that a gate lets through. `True` and "all" mean every kind."""
    if isinstance(chosen, bool):
        chosen = ["all"] if chosen else []
    kinds = frozenset([chosen] if isinstance(chosen, str) else chosen)
    if unknown := kinds - {"all", *CONTENT_KINDS}:
        raise ValueError(
            f"unknown content kind {min(unknown)!r}; choose from all, {', '.join(CONTENT_KINDS)}"
        )
    return frozenset(CONTENT_KINDS) if "all" in kinds else kinds
