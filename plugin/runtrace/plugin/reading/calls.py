"""What every adapter says of a model call, and of tool calls that no hook reports."""

import functools
from collections.abc import Mapping
from typing import Any

from runtrace.contract.codes import UNKNOWN_TOOL
from runtrace.plugin.reading.messages import parsed, plain
from runtrace.recorder.spans import Span

_PARAMETERS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "max_tokens": "maxTokens",
    "max_completion_tokens": "maxTokens",
    "max_output_tokens": "maxTokens",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "reasoning_effort": "reasoningEffort",
}
"""Request parameters, by their names in clients and runtimes, each with its key as metadata."""


@functools.cache
def _keys(prefix: str) -> dict[str, str]:
    return {prefix + name: key for name, key in _PARAMETERS.items()}


def report_parameters(call: Span, settings: Mapping[str, Any], prefix: str = "") -> None:
    keys = _keys(prefix)
    given: dict[str, object] = {
        keys[name]: value
        for name in keys.keys() & settings.keys()
        if isinstance(value := settings[name], int | float | str)
    }
    if given:
        call.facts(given)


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


def report_refused_tool(
    under: Span, name: str | None, call_id: str | None, arguments: object, code: str
) -> None:
    """A call that the runtime answered with an error before any tool ran.

    The name of an unknown tool is the model's invention, so it is content.
    """
    is_known = code != UNKNOWN_TOOL
    tool = under.tool(name if name and is_known else "unknown", call_id=call_id)
    if tool.wants("tool.input"):
        given = parsed(arguments)
        tool.content("tool.input", given if is_known else {"name": name, "arguments": given})
    tool.end("failed", code)


def report_hosted_tool(
    call: Span, name: str, call_id: str | None, *, failed: bool, arguments: object, result: object
) -> None:
    """A tool that the provider ran during `call`. No provider says when, so it takes no time."""
    tool = call.tool(name, call_id=call_id)
    tool.set(toolType="extension")
    if arguments is not None and tool.wants("tool.input"):
        tool.content("tool.input", parsed(arguments))
    if result is not None and tool.wants("tool.output"):
        tool.content("tool.output", plain(result))
    tool.end("failed" if failed else None)
