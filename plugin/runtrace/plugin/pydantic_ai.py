"""Observes a Pydantic AI agent through a capability.

It listens to no events: any listener would turn the agent's model requests into streaming ones.
"""

import functools
from collections.abc import Awaitable, Callable
from time import time_ns
from traceback import walk_tb
from typing import Any, NamedTuple

from runtrace.contract.codes import INVALID_ARGUMENTS, UNKNOWN_TOOL
from runtrace.contract.providers import provider_name
from runtrace.plugin.adapter import Adapter, call_finders, callers, contained, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.pauses import Pauses, rejoin
from runtrace.plugin.reading import messages
from runtrace.plugin.reading import pydantic_ai as reading
from runtrace.plugin.reading.calls import report_parameters, report_refused_tool
from runtrace.plugin.tracker import Tracker, Work
from runtrace.recorder.lineage import Place
from runtrace.recorder.spans import Run, Span

require("pydantic-ai-slim", "2.3.0", "pydantic-ai")

from pydantic_ai import Agent, DeferredToolRequests, exceptions  # noqa: E402
from pydantic_ai._run_context import get_current_run_context  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering  # noqa: E402

_SAVED = "runtrace"
_PAUSES = (exceptions.ApprovalRequired, exceptions.CallDeferred)
_SHORTCUTS = (exceptions.SkipModelRequest, exceptions.SkipToolExecution)
_CANCELLED = getattr(exceptions, "RunCancelled", ())  # Older releases have none.

Describe = Callable[[Any, BaseException | None], None]


def capability(plugin: Plugin) -> "Capability":
    """Pass this in `capabilities=[...]` of each agent to trace; sub-agents do not inherit it."""
    return Capability(plugin)


def attach(plugin: Plugin) -> Adapter:
    """Trace every agent in this process, until `detach()`."""
    return _Everywhere.attach(plugin)


class _BrokenStream(NamedTuple):
    """A streamed call that was cut off. Only the run's end tells whether it failed."""

    call: Span
    ended_at: int


class _Traced(Work):
    """One run of an agent."""

    broken_stream: _BrokenStream | None = None
    unexplained_model: Any = None
    """That of the latest request, if nothing has yet said that any attempt at it failed."""

    def __init__(self, run: Run) -> None:
        super().__init__(None)
        self.run = self.own(run)
        self.under_way: set[object] = set()
        self.unknown_calls: dict[str, Any] = {}
        """Calls of tools that were not offered. A toolset may still turn out to have them."""
        self.compactions = 0
        self.streams = False

    def report_unknown_calls(self) -> None:
        while self.unknown_calls:
            call_id, call = self.unknown_calls.popitem()
            report_refused_tool(self.run, call.tool_name, call_id, call.args, UNKNOWN_TOOL)

    def end_broken_stream(self, error: BaseException | None) -> None:
        """A stream's error is raised where it is read; its own wrapper sees only a cancellation."""
        if broken := self.broken_stream:
            self.broken_stream = None
            cause = error if isinstance(error, Exception) and _is_a_models(error) else None
            if cause and self.unexplained_model:
                reading.report_attempts(broken.call, self.unexplained_model, None, None, cause)
            broken.call.end(error=cause, ended_at=broken.ended_at)


# Shared, so that an agent which is given two of these capabilities is still traced once.
_traced = Tracker[_Traced]()
_pauses = Pauses()


def _is_opening_a_stream() -> bool:
    """A stream is opened where it is first read, outside our wrapper of its request."""
    if not _traced:
        return False
    ctx = get_current_run_context()
    if ctx and (traced := _traced.get(ctx.run_id)) and ctx.run_step in traced.under_way:
        return True
    # Some releases do not say whose stream it is, but only an agent's goes through this module.
    modules = (frame.f_globals.get("__name__") for frame in callers(40))
    is_an_agents = "pydantic_ai.models._continuation" in modules
    return is_an_agents and any(each.streams and each.under_way for each in list(_traced.values()))


call_finders.append(_is_opening_a_stream)


class Capability(AbstractCapability[Any]):
    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.recorder = plugin.recorder
        self.tracker = _traced
        self.active = True

    def detach(self) -> None:
        """Stop observing the agents that hold this capability."""
        self.active = False

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    # The run

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        if ctx.run_id in _traced or not (run := self._start_run(ctx)):
            return await handler()
        traced = _traced.keep(ctx.run_id, _Traced(run))
        try:
            return await _within(run, handler(), functools.partial(self._describe_run, traced, ctx))
        finally:
            _traced.pop(ctx.run_id, None)
            run.end()

    @contained
    def _start_run(self, ctx: Any) -> Run | None:
        run = self.recorder.observed_run(_name(ctx), "agent")
        run.default_session(ctx.conversation_id)
        self._describe_start(run, ctx)
        return run

    @contained
    def _describe_start(self, run: Run, ctx: Any) -> None:
        last = next((each for each in reversed(ctx.messages) if each.kind == "response"), None)
        if last and (saved := (last.metadata or {}).get(_SAVED)):
            rejoin(run, Place.load(saved), _pause_key(ctx))
        elif last and ctx.prompt is None and last.tool_calls:
            _pauses.resume(run, _key_of_one_pause(ctx, last), _pause_key(ctx))
        if ctx.prompt is not None and run.wants("run.input"):
            run.content("run.input", [messages.message("user", reading.prompt_parts(ctx.prompt))])

    @contained
    def _describe_run(
        self, traced: _Traced, ctx: Any, result: Any, error: BaseException | None
    ) -> None:
        run = traced.run
        traced.end_broken_stream(error)
        traced.report_unknown_calls()
        if result is None:
            for _ in range(traced.compactions):
                run.compacted()
            return
        for record in getattr(result, "compactions", ()):
            kept = record.messages_after - record.kept_from
            run.compacted(removed_messages=record.messages_before - kept)
        if isinstance(result.output, DeferredToolRequests):
            _pause(traced, ctx, result)
        elif run.wants("run.output"):
            run.content("run.output", messages.answer(result.output))

    async def before_output_process(self, ctx: Any, *, output: Any, **more: Any) -> Any:
        if traced := _traced.get(ctx.run_id):
            traced.run.set_aside(False)  # An output function may hand off to another agent.
        return output

    # Model requests

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        traced, work = _traced.get(ctx.run_id), handler(request_context)
        if not (traced and (call := self._start_call(traced, ctx, request_context))):
            return await work
        describe = functools.partial(self._describe_call, traced, call, request_context)
        try:
            return await _within(call, work, describe)
        finally:
            traced.under_way.discard(ctx.run_step)
            if call.status == "cancelled" and not traced.run.ended:
                traced.broken_stream = _BrokenStream(call, time_ns())
            else:
                call.end()

    @contained
    def _start_call(self, traced: _Traced, ctx: Any, request: Any) -> Span | None:
        if ctx.run_step in traced.under_way:
            return None
        traced.end_broken_stream(None)
        traced.report_unknown_calls()
        model = reading.candidates(request.model)[0]
        call = traced.run.model(model.model_name, provider=provider_name(model.system))
        traced.under_way.add(ctx.run_step)
        # Older releases do not say whether it streams, so it may.
        traced.streams = getattr(request, "streaming", None) is not False
        # A stream's reader shares the run's context, but what it starts is not the run's work.
        traced.run.set_aside(traced.streams)
        call.set_aside(traced.streams)
        if getattr(request, "streaming", False):
            call.facts({"stream": True})
        return call

    @contained
    def _describe_call(
        self, traced: _Traced, call: Span, request: Any, response: Any, error: BaseException | None
    ) -> None:
        """By now `request` is as it was sent, after all hooks, to the last model that was tried."""
        is_explained = reading.report_attempts(call, request.model, request, response, error)
        traced.unexplained_model = None if is_explained else request.model
        if request.model_settings:
            report_parameters(call, request.model_settings)
        billed = reading.billed_responses(request, response)
        for each in billed:
            compacts = reading.is_compaction(each)
            if each is billed[-1] and not compacts:
                reading.read_response(call, each)
                if call.status == "completed" and each.state in ("incomplete", "interrupted"):
                    call.update(status="cancelled")
                continue
            extra = call.model(each.model_name, provider=provider_name(each.provider_name))
            extra.set(purpose="compaction" if compacts else "earlier_attempt")
            reading.read_usage(extra, each.usage)
            extra.end()
            traced.compactions += compacts
        for part in response.parts if response else ():
            if part.part_kind == "tool-call" and not _is_offered(part.tool_name, request):
                traced.unknown_calls[part.tool_call_id] = part
        for part in request.messages[-1].parts if request.messages else ():
            if getattr(part, "outcome", None) == "denied":
                traced.run.approval(part.tool_name, "rejected", call_id=part.tool_call_id)
        if call.wants("model.input"):
            messages.note_prompt(call, reading.conversation(request.messages))

    # Tools

    async def wrap_tool_execute(
        self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        traced = _traced.get(ctx.run_id)
        if not (traced and (tool := self._start_tool(traced, ctx, call))):
            return await handler(args)
        try:
            return await _within(tool, handler(args), functools.partial(self._describe_tool, tool))
        finally:
            traced.under_way.discard(call.tool_call_id)
            tool.end()

    async def on_tool_validate_error(self, ctx: Any, *, call: Any, error: Any, **more: Any) -> Any:
        if traced := _traced.get(ctx.run_id):
            self._report_bad_arguments(traced, ctx, call)
        raise error

    @contained
    def _report_bad_arguments(self, traced: _Traced, ctx: Any, call: Any) -> None:
        traced.unknown_calls.pop(call.tool_call_id, None)
        if (attempt := f"{ctx.run_step}/{call.tool_call_id}") not in traced.under_way:
            traced.under_way.add(attempt)  # A second capability would report it again.
            name, call_id = call.tool_name, call.tool_call_id
            report_refused_tool(traced.run, name, call_id, call.args, INVALID_ARGUMENTS)

    @contained
    def _start_tool(self, traced: _Traced, ctx: Any, call: Any) -> Span | None:
        name, call_id = call.tool_name, call.tool_call_id
        if call_id in traced.under_way:
            return None
        traced.unknown_calls.pop(call_id, None)
        if ctx.tool_call_approved:
            traced.run.approval(name, "approved", call_id=call_id)
        tool = traced.run.tool(name, call_id=call_id, attempt=ctx.retry + 1 if ctx.retry else None)
        traced.under_way.add(call_id)
        if tool.wants("tool.input"):
            tool.content("tool.input", messages.parsed(call.args))
        return tool

    @contained
    def _describe_tool(self, tool: Span, result: Any, error: BaseException | None) -> None:
        if not error and tool.wants("tool.output"):
            tool.content("tool.output", messages.plain(result))


class _Everywhere(Adapter):
    """Adds the capability to every run, by wrapping `Agent.iter`, which all runs go through.

    Pydantic AI's one hook for the whole process is `instrument_all`. That is a single slot: taking
    it would cost the host its own spans, and the host taking it would cost us ours.
    """

    covers = ("pydantic-ai",)

    def hook_in(self) -> None:
        ours = self._capability = Capability(self.plugin)
        self.tracker = Tracker()
        self._original = original = Agent.iter

        @functools.wraps(original)
        def traced_iter(*arguments: Any, **options: Any) -> Any:
            if ours.active:
                options["capabilities"] = [*(options.get("capabilities") or ()), ours]
            return original(*arguments, **options)

        Agent.iter = self._wrapper = traced_iter  # type: ignore[method-assign]

    def hook_out(self) -> None:
        self._capability.detach()
        if Agent.iter is self._wrapper:  # Or else another has wrapped ours, which stays, idle.
            Agent.iter = self._original  # type: ignore[method-assign]

    def current_key(self) -> object:
        return None  # The capability's spans are entered, like a host's own.


async def _within(span: Span, work: Awaitable[Any], describe: Describe) -> Any:
    """Like `with span`, but the caller ends it."""
    span.__enter__()
    try:
        result = await work
    except BaseException as error:
        _note(span, error)
        describe(None, error)
        raise
    finally:
        span.leave()
    describe(result, None)
    return result


def _note(span: Span, error: BaseException) -> None:
    """Pydantic AI also raises to pause, to skip and to cancel."""
    if isinstance(error, _PAUSES):
        span.update(status="paused")
    elif isinstance(error, _CANCELLED):
        span.update(status="cancelled", code=type(error).__name__)
    elif not isinstance(error, _SHORTCUTS):
        span.update(error=error)


def _pause(traced: _Traced, ctx: Any, result: Any) -> None:
    run = traced.run
    run.pause("approval" if result.output.approvals else "deferred")
    run.set(pauseKey=_pause_key(ctx))
    for call in result.output.approvals:
        run.annotate("approval.requested", toolName=call.tool_name, toolCallId=call.tool_call_id)
    # Saved with the history and never sent to a model, so any process can carry on.
    saved = run.place().without_labels().save()
    result.response.metadata = (result.response.metadata or {}) | {_SAVED: saved}
    if traced.streams:  # `run_stream` has handed out its history already.
        _pauses.note(run, _key_of_one_pause(ctx, result.response), _pause_key(ctx))


def _is_offered(tool: str, request: Any) -> bool:
    return tool in request.model_request_parameters.tool_defs


def _name(ctx: Any) -> str:
    return (ctx.agent and ctx.agent.name) or "agent"


def _pause_key(ctx: Any) -> str:
    return f"{_name(ctx)}/{ctx.conversation_id}"


def _key_of_one_pause(ctx: Any, response: Any) -> str:
    return "/".join([str(ctx.conversation_id), *(c.tool_call_id for c in response.tool_calls[:1])])


def _is_a_models(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("pydantic_ai.models") for module in modules)
