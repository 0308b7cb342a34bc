"""Reads the OpenAI Agents SDK's spans for model calls."""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from runtrace.plugin.adapter import callers
from runtrace.plugin.reading import messages, openai
from runtrace.plugin.reading.calls import report_parameters
from runtrace.plugin.reading.openai import field
from runtrace.recorder.spans import Span


class Turn(NamedTuple):
    """A call's items. The SDK gives none if the host told it to keep sensitive data out."""

    prompt: str | Sequence[Any]
    answer: Sequence[Any]
    answer_types: Sequence[str]

    def approval_requests(self) -> list[Any]:
        return [each for each in self.answer if field(each, "type") == "mcp_approval_request"]


def _model_frame() -> FrameType | None:
    """The frame of the model's method that is starting a span.

    No span or hook has the model that a Responses call asked for, nor the id, model and finish
    reason of a Chat Completions answer. Only that method's variables do. If the SDK renames them,
    those facts go missing, and tests fail.
    """
    for frame in callers(12):
        if frame.f_code.co_name in ("get_response", "stream_response"):
            return frame
    return None


def read_request(call: Span, data: Any) -> FrameType | None:
    """Returns what `read_answer` needs."""
    frame = _model_frame()
    variables = frame.f_locals if frame else {}
    model = variables.get("self")
    name = getattr(data, "model", None) or getattr(model, "model", None)
    is_openai = data.type == "response" or type(model).__name__.startswith("OpenAI")
    call.update(model=name, provider="openai" if is_openai else None)
    if settings := variables.get("model_settings"):
        effort = settings.reasoning and {"reasoning_effort": field(settings.reasoning, "effort")}
        report_parameters(call, vars(settings) | effort if effort else vars(settings))
    return frame


class AnsweredCall(NamedTuple):
    id: str
    name: str
    was_refused: bool


def answered_calls(frame: FrameType | None) -> Iterator[AnsweredCall]:
    """The tool calls whose answers end a prompt."""
    items = frame.f_locals.get("input") if frame else None
    if not isinstance(items, list):
        return
    for item in reversed(items):
        if field(item, "type") != "function_call_output":
            return
        call_id = field(item, "call_id")
        names = (field(each, "name") for each in items if field(each, "call_id") == call_id)
        was_refused = field(item, "output") == "Tool execution was not approved."
        yield AnsweredCall(call_id, next(filter(None, names), ""), was_refused)


def read_answer(call: Span, data: Any, frame: FrameType | None) -> Turn:
    openai.read_usage(call, data.usage)
    response = data.response if data.type == "response" else None
    if frame and not response:
        named = map(frame.f_locals.get, ("final_response", "terminal_response", "response"))
        response = next(filter(None, named), None)
    types = openai.read_response(call, response) if response else []
    if data.type == "response":
        turn = Turn(data.input or (), data.response.output if data.response else (), types)
    else:  # Streamed, the output is one whole response.
        items = [each for item in data.output or () for each in field(item, "output") or [item]]
        turn = Turn(data.input or (), items, types)
    if turn.prompt and call.wants("model.input"):
        prompt = openai.conversation(turn.prompt)
        instructions = frame and frame.f_locals.get("system_instructions")
        if data.type == "response" and instructions:
            prompt.insert(0, messages.message("system", [messages.text(instructions)]))
        messages.note_prompt(call, prompt)
    if turn.answer and call.wants("model.output"):
        reasons = openai.finish_reasons(openai.fields(response), "function_call" in types)
        reason = reasons[0] if reasons else None
        parts = (part for each in openai.conversation(turn.answer) for part in each["parts"])
        call.content("model.output", [messages.message("assistant", parts, reason)])
    return turn


def note_input(run: Span, first: Turn) -> None:
    if run.wants("run.input"):
        _note(run, "run.input", messages.last_said(openai.conversation(first.prompt), "user"))


def note_output(run: Span, last: Turn) -> None:
    if run.wants("run.output"):
        _note(run, "run.output", messages.last_said(openai.conversation(last.answer), "assistant"))


def _note(run: Span, kind: str, said: object) -> None:
    if said:
        run.content(kind, said)
