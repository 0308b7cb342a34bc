"""Reads LangChain's messages and model results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages

from runtrace.contract.limits import MAX_ITEMS
from runtrace.plugin.reading import messages, openai
from runtrace.plugin.reading.calls import report_hosted_tool, report_usage
from runtrace.plugin.reading.messages import Message, Part
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.spans import Span

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_DECISIONS = {"approve": "approved", "edit": "edited", "reject": "rejected", "respond": "answered"}
_ANTHROPIC_HOSTED = ("server_tool_use", "mcp_tool_use")


def read_result(call: Span, result: Any) -> None:
    generations = [each for group in result.generations for each in group]
    # Each of several candidates repeats the usage of the whole call.
    first = getattr(generations[0], "message", None) if generations else None
    extra = result.llm_output or {}
    usage = getattr(first, "usage_metadata", None)
    if usage and usage.get("total_cost") == 0:  # How LangChain marks an answer from its cache.
        call.set(purpose="cached")
        call.usage(input_tokens=0, output_tokens=0)
    else:
        _read_usage(call, usage, extra)
        if first and isinstance(first.content, list):
            _read_hosted_tools(call, [each for each in first.content if isinstance(each, dict)])
    reasons = [reason for each in generations if (reason := _finish_reason(each))]
    if about := (first and first.response_metadata) or extra:
        model = about.get("model_name") or about.get("model")
        response_id = about.get("id") or extra.get("id") or (first and first.id)
        if response_id and response_id.startswith(("lc_", "run-")):  # LangChain made it up.
            response_id = None
        call.response(model=model, id=response_id, finish_reasons=reasons or None)
    if call.wants("model.output") and (answers := [_answer(each) for each in generations]):
        call.content("model.output", answers)


def _read_usage(call: Span, usage: Mapping[str, Any] | None, extra: Mapping[str, Any]) -> None:
    if not usage:  # A completion model, or one that reported nothing.
        return openai.read_usage(call, extra.get("token_usage"))
    cache, output = usage.get("input_token_details"), usage.get("output_token_details")
    written = _subset(cache, "cache_creation") or _subset(cache, "m_input_tokens", "h_input_tokens")
    return report_usage(
        call,
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        _subset(cache, "cache_read"),
        written,
        _subset(output, "reasoning"),
    )


def _subset(details: Mapping[str, Any] | None, *endings: str) -> int:
    """Keys vary: `priority_cache_read` by tier, `ephemeral_5m_input_tokens` by lifetime."""
    total = 0
    for key, count in details.items() if details else ():
        if count and key.endswith(endings):
            total += count
    return total


def _finish_reason(generation: Any) -> str | None:
    message = getattr(generation, "message", None)
    about = (message and message.response_metadata) or generation.generation_info
    if not about:
        return None
    reason: str | None = (
        about.get("finish_reason") or about.get("stop_reason") or about.get("stopReason")
    )
    if "status" not in about:  # OpenAI's Responses API has a status in place of a reason.
        return reason
    calls_a_tool = bool(getattr(message, "tool_calls", None))
    return next(iter(openai.finish_reasons(about, calls_a_tool)), None)


def _read_hosted_tools(call: Span, blocks: list[dict[str, Any]]) -> None:
    openai.read_hosted_tools(call, blocks)
    for block in blocks:
        if block.get("type") in _ANTHROPIC_HOSTED:
            answer = next((each for each in blocks if each.get("tool_use_id") == block["id"]), {})
            result = answer.get("content")
            is_error = isinstance(result, dict) and result.get("type", "").endswith("_error")
            report_hosted_tool(
                call,
                block["name"],
                block["id"],
                failed=is_error or bool(answer.get("is_error")),
                arguments=block.get("input") or block.get("partial_json"),
                result=result,
            )


def _answer(generation: Any) -> Message:
    message = getattr(generation, "message", None)
    parts = _parts(message) if message else [messages.text(generation.text)]
    return messages.message("assistant", parts, _finish_reason(generation))


def conversation(given: Any) -> list[Message]:
    return [
        messages.message(getattr(each, "role", _ROLES.get(each.type, each.type)), _parts(each))
        for each in convert_to_messages(given if isinstance(given, list) else [given])
    ]


def _parts(message: Any) -> Iterator[Part]:
    if message.type == "tool":
        yield messages.tool_result(message.tool_call_id, message.content)
        return
    for block in message.content_blocks:
        kind = block["type"]
        if kind == "text":
            yield messages.text(block["text"])
        elif kind == "reasoning":
            yield messages.reasoning(block.get("reasoning"))
        elif kind in ("tool_call", "tool_call_chunk", "invalid_tool_call"):
            yield messages.tool_call(block.get("id"), block.get("name"), block.get("args"))
        else:
            yield messages.other(kind)


def state(value: Any, role: str) -> object:
    """A chain's input or output. Of a state that is only a conversation, what `role` said last."""
    if isinstance(value, str):
        return [messages.message(role, [messages.text(value)])]
    if isinstance(value, BaseMessage):
        value = {"messages": [value]}
    if isinstance(value, dict) and value.keys() == {"messages"}:
        try:
            return messages.last_said(conversation(value["messages"]), role)
        except (ValueError, NotImplementedError) as error:  # The host's own idea of messages.
            reraise_if_hosts(error)
    return messages.plain(value)


def first_message(result: Any) -> Any:
    first = next((each for group in result.generations for each in group), None)
    return getattr(first, "message", None)


class ToolCalls:
    """A tree's tool calls that no tool has started on. A graph may answer one with an error."""

    def __init__(self) -> None:
        self.waiting: dict[str | None, Mapping[str, Any]] = {}
        self._offered: Sequence[Any] = ()

    def offer(self, parameters: Mapping[str, Any]) -> None:
        self._offered = parameters.get("tools") or ()

    def knows(self, name: str | None) -> bool:
        tools = (each for each in self._offered if isinstance(each, dict))
        return any(each.get("function", each).get("name") == name for each in tools)

    def expect(self, calls: Iterable[Mapping[str, Any]]) -> None:
        for call in calls:
            if len(self.waiting) < MAX_ITEMS:
                self.waiting[call["id"]] = call

    def refused_in(self, outputs: Any) -> Iterator[Mapping[str, Any]]:
        """The waiting calls that a node's output answers with an error."""
        answers = outputs.get("messages") if isinstance(outputs, dict) else outputs
        for answer in reversed(answers) if isinstance(answers, list) else ():
            if not isinstance(answer, ToolMessage):
                return
            call = self.waiting.pop(answer.tool_call_id, None)
            if call and answer.status == "error":
                yield call


# What `HumanInTheLoopMiddleware` asks, and what it is told


class Decision(NamedTuple):
    tool: str
    call_id: str | None
    decision: str


def tools_to_approve(interrupt: BaseException) -> Iterator[str]:
    for each in next(iter(interrupt.args), None) or ():
        asked = getattr(each, "value", None)
        if isinstance(asked, dict) and "review_configs" in asked:
            yield from (request["name"] for request in asked["action_requests"])


def decisions(resume: Any, state: Any) -> Iterator[Decision]:
    """They are given in order, for only those calls that needed one. If that is not all of the
    calls, nothing says which tool a decision is about."""
    given = resume.get("decisions") if isinstance(resume, dict) else None
    if not (isinstance(given, list) and isinstance(state, dict) and state.get("messages")):
        return
    calls = getattr(state["messages"][-1], "tool_calls", ())
    for index, each in enumerate(given):
        call = calls[index] if len(calls) == len(given) else {}
        if isinstance(each, dict) and (decision := _DECISIONS.get(each.get("type", ""))):
            yield Decision(call.get("name", ""), call.get("id"), decision)
