"""Reads OpenAI's two wire formats, Responses and Chat Completions, as objects or as dicts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runtrace.plugin.reading import messages
from runtrace.plugin.reading.calls import report_hosted_tool, report_usage
from runtrace.plugin.reading.messages import Message, Part
from runtrace.recorder.spans import Span

_HOSTED_TOOLS = {
    "code_interpreter_call": "code_interpreter",
    "file_search_call": "file_search",
    "image_generation_call": "image_generation",
    "mcp_call": "mcp",
    "web_search_call": "web_search",
}


def field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def fields(item: Any) -> Mapping[str, Any]:
    """For reading several, some of them absent, which is slow on a Pydantic model."""
    if isinstance(item, dict):
        return item
    declared: dict[str, Any] = getattr(item, "__dict__", {})
    extra = getattr(item, "__pydantic_extra__", None)
    return declared | extra if extra else declared


def read_usage(call: Span, usage: Any) -> None:
    get = fields(usage).get
    inputs = fields(get("input_tokens_details") or get("prompt_tokens_details"))
    outputs = fields(get("output_tokens_details") or get("completion_tokens_details"))
    report_usage(
        call,
        get("input_tokens") or get("prompt_tokens"),
        get("output_tokens") or get("completion_tokens") or 0,
        inputs.get("cached_tokens"),
        inputs.get("cache_write_tokens"),
        outputs.get("reasoning_tokens"),
    )


def read_billed_error(call: Span, error: BaseException) -> None:
    """`parse` raises if an answer was cut short, and the error carries what was billed."""
    if completion := getattr(error, "completion", None):
        read_usage(call, field(completion, "usage"))
        read_response(call, completion)


def read_response(call: Span, response: Any) -> list[str]:
    """Returns the types of its items."""
    get = (given := fields(response)).get
    items = get("output") or ()
    types = [field(each, "type") for each in items]
    response_id = None if get("id") == "__fake_id__" else get("id")  # The Agents SDK's own.
    reasons = finish_reasons(given, "function_call" in types) or None
    call.response(model=get("model"), id=response_id, finish_reasons=reasons)
    if not _HOSTED_TOOLS.keys().isdisjoint(types):
        read_hosted_tools(call, items)
    return types


def finish_reasons(response: Mapping[str, Any], calls_a_tool: bool) -> list[str]:
    if response.get("status") == "completed":  # The Responses API has a status in their place.
        return ["tool_calls" if calls_a_tool else "stop"]
    if reason := field(response.get("incomplete_details"), "reason"):
        return ["length" if reason == "max_output_tokens" else reason]
    choices = response.get("choices") or ()
    return [reason for each in choices if (reason := field(each, "finish_reason"))]


def read_hosted_tools(call: Span, items: Iterable[Any]) -> None:
    for item in items:
        if name := _HOSTED_TOOLS.get(field(item, "type")):
            given = (field(item, key) for key in ("arguments", "action", "queries", "code"))
            report_hosted_tool(
                call,
                field(item, "name") or name,
                field(item, "id"),
                failed=field(item, "status") == "failed" or bool(field(item, "error")),
                arguments=next(filter(None, given), None),
                result=field(item, "output") or field(item, "results") or field(item, "outputs"),
            )


def conversation(items: str | Iterable[Any]) -> list[Message]:
    """A prompt, or the items or messages of either format."""
    if isinstance(items, str):
        return [messages.message("user", [messages.text(items)])]
    shaped: list[Message] = []
    for item in items:
        role, parts = _role(item), list(_parts(item))
        if shaped and role == shaped[-1]["role"] == "assistant":  # One turn is several items.
            shaped[-1]["parts"] += parts
        else:
            shaped.append(messages.message(role, parts))
    return shaped


def _role(item: Any) -> str:
    return field(item, "role") or (
        "tool" if (field(item, "type") or "").endswith("_output") else "assistant"
    )


def _parts(item: Any) -> Iterator[Part]:
    kind, content = field(item, "type") or "message", field(item, "content")
    if kind in ("function_call", "custom_tool_call"):
        arguments = field(item, "arguments") or field(item, "input")
        yield messages.tool_call(field(item, "call_id"), field(item, "name"), arguments)
    elif kind.endswith("_output"):
        yield messages.tool_result(field(item, "call_id"), field(item, "output"))
    elif kind == "reasoning":
        yield from (
            messages.reasoning(field(each, "text")) for each in field(item, "summary") or ()
        )
    elif kind != "message":
        yield messages.other(kind)
    elif field(item, "role") == "tool":
        yield messages.tool_result(field(item, "tool_call_id"), content)
    else:
        for piece in [content] if isinstance(content, str) else content or ():
            said = piece if isinstance(piece, str) else field(piece, "text")
            said = said or field(piece, "refusal")
            yield messages.text(said) if said else messages.other(field(piece, "type") or "text")
        for call in field(item, "tool_calls") or ():
            function = field(call, "function")
            name, arguments = field(function, "name"), field(function, "arguments")
            yield messages.tool_call(field(call, "id"), name, arguments)
