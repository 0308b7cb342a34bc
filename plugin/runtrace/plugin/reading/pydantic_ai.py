"""Reads Pydantic AI's messages, and the attempts that one model request was made of."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from runtrace.contract.codes import code_of, well_known
from runtrace.contract.providers import provider_name
from runtrace.plugin.reading import messages
from runtrace.plugin.reading.calls import report_hosted_tool, report_usage
from runtrace.plugin.reading.messages import Message, Part
from runtrace.recorder.spans import Span

_ROLES = {"system-prompt": "system", "tool-return": "tool"}


def candidates(model: Any) -> list[Any]:
    """The models that a `FallbackModel` tries, in order. Any other model is its own."""
    inner = getattr(model, "models", None)
    return [leaf for each in inner for leaf in candidates(each)] if inner else [model]


def read_usage(call: Span, usage: Any) -> None:
    reasoning = getattr(usage, "output_reasoning_tokens", 0) or (
        usage.details.get("reasoning_tokens") or usage.details.get("thinking_tokens")
    )
    report_usage(
        call,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        reasoning,
    )
    cost = getattr(usage, "cost", None)
    if cost is not None and (usage.input_tokens or usage.output_tokens):
        call.cost(cost)


def read_response(call: Span, response: Any) -> None:
    read_usage(call, response.usage)
    reason = response.finish_reason
    call.response(
        model=response.model_name,
        id=response.provider_response_id,
        finish_reasons=[reason] if reason else None,
    )
    if hosted := [part for part in response.parts if part.part_kind.startswith("builtin-tool")]:
        _read_hosted_tools(call, hosted)
    if call.wants("model.output"):
        parts = (shaped for part in response.parts for shaped in _parts(part))
        call.content("model.output", [messages.message("assistant", parts, reason)])


def _read_hosted_tools(call: Span, parts: Sequence[Any]) -> None:
    """A call and its result are two parts, and either may be missing."""
    asked = {each.tool_call_id: each for each in parts if each.part_kind.endswith("call")}
    answers = {each.tool_call_id: each for each in parts if each.part_kind.endswith("return")}
    for call_id, part in (asked | answers).items():
        result = getattr(part, "content", None)
        told = result if isinstance(result, dict) else {}
        is_error = told.get("error") or str(told.get("type")).endswith("_error")
        report_hosted_tool(
            call,
            part.tool_name,
            call_id,
            failed=bool(is_error) or "failed" in (told.get("status"), getattr(part, "outcome", "")),
            arguments=getattr(asked.get(call_id), "args", None),
            result=result,
        )


class Attempt(NamedTuple):
    model: str
    provider: str | None
    error: str = ""
    """Its class, and perhaps ": " and its text."""
    usage: Any = None
    started_at: int = 0
    ended_at: int = 0
    falls_back: bool = True


def report_attempts(
    call: Span, model: Any, request: Any, response: Any, error: BaseException | None
) -> bool:
    """Gives each earlier attempt a span, so that `call` is the last. True if any had failed."""
    models = candidates(model)
    failed = _recorded_attempts(request, response, error) or _inferred(models, response, error)
    if not failed and len(models) == 1:
        call.update(model=models[0].model_name, provider=provider_name(models[0].system))
        return False
    fallbacks = sum(attempt.falls_back for attempt in failed)
    all_failed = isinstance(error, ExceptionGroup) or (error and fallbacks >= len(models) > 1)
    last = failed.pop() if failed and all_failed else None
    for attempt in failed:
        earlier = call.run.model(started_at=attempt.started_at or call.started_at)
        _read_attempt(earlier, attempt)
        ended_at = attempt.ended_at or call.started_at + 1
        earlier.end(ended_at=ended_at)
        call.update(started_at=ended_at)
    if last:
        _read_attempt(call, last)
    else:
        model = models[min(fallbacks, len(models) - 1)]
        call.update(model=model.model_name, provider=provider_name(model.system))
    return bool(failed or last)


def _recorded_attempts(request: Any, response: Any, error: BaseException | None) -> list[Attempt]:
    """Those before the answer, or all that there were if there was none."""
    if response:
        recorded = getattr(response, "failed_attempts", None)
    else:  # The private list is the only record if an error ended a chain of fallbacks early.
        recorded = getattr(error, "attempts", None) or getattr(request, "_usage_attempts", None)
    return [
        Attempt(
            each.model_name,
            each.provider_name,
            each.error or "ResponseRejected",
            each.usage,
            started_at=(start := int(each.timestamp.timestamp() * 1e6) * 1000),
            ended_at=start + int(each.duration.total_seconds() * 1e9),
            falls_back=getattr(each, "kind", "fallback") == "fallback",
        )
        for each in recorded or ()
    ]


def _inferred(models: list[Any], response: Any, error: BaseException | None) -> list[Attempt]:
    """Older releases record none. The models before the one that had the last word have failed."""
    if len(models) == 1:
        return []
    if isinstance(error, ExceptionGroup):
        causes = zip(models, error.exceptions, strict=False)
        return [Attempt(each.model_name, each.system, code_of(cause)) for each, cause in causes]
    last = getattr(response or error, "model_name", None) or ""
    names = [each.model_name for each in models]
    asked = max((name for name in names if last.startswith(name)), key=len, default=names[0])
    return [Attempt(each.model_name, each.system) for each in models[: names.index(asked)]]


def _read_attempt(call: Span, attempt: Attempt) -> None:
    name, _, words = attempt.error.partition(": ")
    call.update(
        model=attempt.model,
        provider=provider_name(attempt.provider),
        status="failed",
        code=well_known(name, words) or name.lstrip("_"),
    )
    if words:
        call.content("error.message", words)
    if attempt.usage:
        read_usage(call, attempt.usage)


def billed_responses(request: Any, response: Any) -> Sequence[Any]:
    """A compaction, or an answer that was cut off or that a hook refused, is billed too.

    Only these lists, which are not public, have their tokens.
    """
    # A rejected answer is among the failed attempts. A compaction that was discarded is not.
    rejected = getattr(request, "_rejected_usage_responses", ())
    billed = [
        each
        for each in getattr(request, "_usage_responses", ())
        if is_compaction(each) or not any(each is other for other in rejected)
    ]
    return billed or ([response] if response else [])


def is_compaction(response: Any) -> bool:
    return len(response.parts) == 1 and response.parts[0].part_kind == "compaction"


def conversation(history: Sequence[Any]) -> list[Message]:
    shaped: list[Message] = []
    if instructions := history and getattr(history[-1], "instructions", None):
        shaped.append(messages.message("system", [messages.text(instructions)]))
    for each in history:
        if each.kind == "response":
            parts = (shaped for part in each.parts for shaped in _parts(part))
            shaped.append(messages.message("assistant", parts))
        else:
            shaped += (messages.message(_role(part), _parts(part)) for part in each.parts)
    return shaped


def _role(part: Any) -> str:
    answers_a_call = part.part_kind == "retry-prompt" and part.tool_name
    return "tool" if answers_a_call else _ROLES.get(part.part_kind, "user")


def _parts(part: Any) -> Iterator[Part]:
    kind = part.part_kind
    if kind in ("text", "system-prompt", "user-prompt"):
        yield from prompt_parts(part.content)
    elif kind == "thinking":
        yield messages.reasoning(part.content)
    elif kind == "tool-call":
        yield messages.tool_call(part.tool_call_id, part.tool_name, part.args)
    elif kind == "tool-return":
        yield messages.tool_result(part.tool_call_id, part.content)
    elif kind == "retry-prompt" and part.tool_name:
        yield messages.tool_result(part.tool_call_id, part.model_response())
    elif kind == "retry-prompt":
        yield messages.text(part.model_response())
    else:
        yield messages.other(kind)


def prompt_parts(content: Any) -> Iterator[Part]:
    pieces: Iterable[Any] = [content] if isinstance(content, str) else content
    for piece in pieces:
        said = piece if isinstance(piece, str) else getattr(piece, "content", None)
        yield messages.text(said) if isinstance(said, str) else messages.other(piece.kind)
