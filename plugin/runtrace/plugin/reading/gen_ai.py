"""Reads OpenTelemetry spans that follow the GenAI conventions, and Strands' older events."""

from collections.abc import Iterator, Mapping
from typing import Any

from runtrace.contract.providers import provider_name
from runtrace.plugin.reading import messages
from runtrace.plugin.reading.calls import report_parameters, report_usage
from runtrace.plugin.reading.messages import Message, Part
from runtrace.recorder.spans import Span

_REQUEST = "gen_ai.request."
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def has_usage(attributes: Mapping[str, Any]) -> bool:
    return "gen_ai.usage.input_tokens" in attributes or "gen_ai.usage.prompt_tokens" in attributes


def read_call(call: Span, span: Any, attributes: Mapping[str, Any]) -> None:
    get = attributes.get
    milliseconds = get("gen_ai.server.time_to_first_token", 0)  # Strands' name, and its unit.
    first_chunk = get("gen_ai.response.time_to_first_chunk") or milliseconds / 1000
    call.update(
        model=get("gen_ai.request.model") or get("gen_ai.response.model"),
        provider=provider_name(get("gen_ai.provider.name") or get("gen_ai.system")),
        time_to_first_chunk=float(first_chunk),
    )
    report_usage(
        call,
        get("gen_ai.usage.input_tokens") or get("gen_ai.usage.prompt_tokens"),
        get("gen_ai.usage.output_tokens", get("gen_ai.usage.completion_tokens")),
        get("gen_ai.usage.cache_read.input_tokens"),
        get("gen_ai.usage.cache_write.input_tokens")
        or get("gen_ai.usage.cache_creation.input_tokens"),
        get("gen_ai.usage.reasoning.output_tokens"),
    )
    report_parameters(call, attributes, _REQUEST)
    reasons = get("gen_ai.response.finish_reasons")
    if not reasons and (reason := stopped_by(span)):
        reasons = [reason]
    model, response_id = get("gen_ai.response.model"), get("gen_ai.response.id")
    call.response(model=model, id=response_id, finish_reasons=reasons)
    if call.wants("model.input") and (prompt := _prompt(span)):
        messages.note_prompt(call, prompt)
    if call.wants("model.output") and (answer := _answer(span)):
        call.content("model.output", answer)


def read_run_content(run: Span, span: Any) -> None:
    if run.wants("run.input") and (asked := messages.last_said(_prompt(span), "user")):
        run.content("run.input", asked)
    if run.wants("run.output") and (said := messages.last_said(_answer(span), "assistant")):
        run.content("run.output", said)


def read_tool_content(tool: Span, span: Any) -> None:
    if tool.wants("tool.input"):
        given = _find(span, "gen_ai.tool.call.arguments") or _find(span, "content")
        if given is not None:
            tool.content("tool.input", messages.parsed(given))
    if tool.wants("tool.output"):
        result = _find(span, "gen_ai.tool.call.result") or _find(span, "message")
        if result is not None:
            tool.content("tool.output", messages.parsed(result))


def stopped_by(span: Any) -> Any:
    """Strands says why a model or an agent stopped only in its last event."""
    events = span.events
    return (events[-1].attributes or {}).get("finish_reason") if events else None


def _find(span: Any, key: str) -> Any:
    """In the conventions' own attributes, or in one of their events."""
    places = [event.attributes for event in span.events if event.name.startswith("gen_ai.")]
    if key.startswith("gen_ai."):
        places.insert(0, span.attributes)
    return next((place[key] for place in places if place and key in place), None)


def _shaped(given: Any) -> list[Message]:
    listed = messages.parsed(given)
    return [
        each | {"parts": [part for part in each["parts"] if "type" in part]}
        for each in (listed if isinstance(listed, list) else ())
        if isinstance(each, dict) and "role" in each and isinstance(each.get("parts"), list)
    ]


def _prompt(span: Any) -> list[Message]:
    prompt = _shaped(_find(span, "gen_ai.input.messages")) or [
        messages.message(_ROLES[event.name], _blocks(event.attributes.get("content")))
        for event in span.events
        if event.name in _ROLES
    ]
    if instructions := _find(span, "gen_ai.system_instructions"):
        prompt.insert(0, messages.message("system", _blocks(instructions)))
    return prompt


def _answer(span: Any) -> list[Message]:
    if shaped := _shaped(_find(span, "gen_ai.output.messages")):
        return shaped
    said = _find(span, "message")
    return [messages.message("assistant", _blocks(said), stopped_by(span))] if said else []


def _blocks(given: Any) -> Iterator[Part]:
    """Text, or JSON for a list of parts or of Bedrock's content blocks."""
    blocks = messages.parsed(given)
    if not (isinstance(blocks, list) and all(isinstance(each, dict) for each in blocks)):
        yield messages.text(given)
        return
    for block in blocks:
        if "content" in block and "type" in block:
            yield block
        elif "text" in block:
            is_thought = block.get("type") == "reasoning"
            yield (messages.reasoning if is_thought else messages.text)(block["text"])
        elif call := block.get("toolUse"):
            yield messages.tool_call(call.get("toolUseId"), call.get("name"), call.get("input"))
        elif result := block.get("toolResult"):
            yield messages.tool_result(result.get("toolUseId"), result.get("content"))
        else:
            yield messages.other(next(iter(block), "unknown"))
