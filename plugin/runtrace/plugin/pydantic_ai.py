"""Observes a Pydantic AI agent through a capability.

It listens to no events: any listener would turn the agent's model requests into streaming ones.
"""

import sys
from collections.abc import Awaitable, Callable
from time import time_ns
from traceback import walk_tb
from typing import Any

from runtrace.plugin.adapter import Pauses, contained, report_usage, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.tracker import Tracker, Work
from runtrace.recorder.spans import Run, Span

require("pydantic-ai-slim", "2.85.0", "pydantic-ai")

from pydantic_ai import DeferredToolRequests, exceptions  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering  # noqa: E402

_SAVED = "runtrace"
_PAUSES = (exceptions.ApprovalRequired, exceptions.CallDeferred)
_SHORTCUTS = (exceptions.SkipModelRequest, exceptions.SkipToolExecution)


def capability(plugin: Plugin) -> "Capability":
    """Pass this in `capabilities=[...]` of each agent to trace; sub-agents do not inherit it."""
    return Capability(plugin)


class _Traced(Work):
    """One run of an agent."""

    broken_stream: Span | None = None
    """A streamed call that was cut off. Only the run's end tells whether it failed."""
    broken_at = 0

    def __init__(self, run: Run) -> None:
        super().__init__(None)
        self.run = self.own(run)
        self.under_way: set[object] = set()
        self.compactions = 0
        self.streams = False

    def hold(self, call: Span) -> None:
        self.end_broken_stream(None)
        self.broken_stream, self.broken_at = call, time_ns()

    def end_broken_stream(self, error: BaseException | None) -> None:
        """A stream's error is raised where it is read; its own wrapper sees only a cancellation."""
        if self.broken_stream:
            cause = error if isinstance(error, Exception) and _is_a_models(error) else None
            self.broken_stream.end(error=cause, ended_at=self.broken_at)

    def lend_to_stream(self, streams: bool) -> None:
        """A stream's reader shares the run's context, but what it starts is not the run's work."""
        self.run.set_aside(streams)


# Shared, so that an agent which is given two of these capabilities is still traced once.
_traced = Tracker[_Traced]()
_pauses = Pauses()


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

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        if ctx.run_id in _traced or not (run := self._start_run(ctx)):
            return await handler()
        traced = _traced.keep(ctx.run_id, _Traced(run))
        try:
            return await _within(run, handler(), lambda result: self._end_run(traced, ctx, result))
        finally:
            _traced.pop(ctx.run_id, None)

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        traced, work = _traced.get(ctx.run_id), handler(request_context)
        if not (traced and (call := self._start_call(traced, ctx, request_context))):
            return await work
        response = None
        call.__enter__()
        try:
            response = await work
            return response
        except BaseException as error:
            _note(call, error)
            raise
        finally:
            call.leave()
            traced.under_way.discard(ctx.run_step)
            self._describe_call(traced, call, request_context, response)
            if request_context.streaming and call.status == "cancelled" and not traced.run.ended:
                traced.hold(call)
            else:
                call.end()

    async def wrap_tool_execute(
        self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        traced = _traced.get(ctx.run_id)
        if not (traced and (tool := self._start_tool(traced, ctx, call))):
            return await handler(args)
        try:
            return await _within(tool, handler(args))
        finally:
            traced.under_way.discard(call.tool_call_id)

    async def before_output_process(self, ctx: Any, *, output: Any, **more: Any) -> Any:
        if traced := _traced.get(ctx.run_id):
            traced.lend_to_stream(False)  # An output function may hand off to another agent.
        return output

    @contained
    def _start_run(self, ctx: Any) -> Run | None:
        last = next((each for each in reversed(ctx.messages) if each.kind == "response"), None)
        saved = (last.metadata or {}).get(_SAVED) if last else None
        run = self.plugin.run((ctx.agent and ctx.agent.name) or "agent", resumes=saved)
        run.default_session(ctx.conversation_id)
        if last and not saved and ctx.prompt is None and last.tool_calls:
            _pauses.resume(run, _pause_key(ctx, last))
        return run

    @contained
    def _end_run(self, traced: _Traced, ctx: Any, result: Any) -> None:
        run = traced.run
        traced.end_broken_stream(None if result else sys.exception())
        if result is None:
            for _ in range(traced.compactions):
                run.compacted()
            return
        for record in result.compactions:
            kept = record.messages_after - record.kept_from
            run.compacted(removed_messages=record.messages_before - kept)
        if isinstance(result.output, DeferredToolRequests):
            run.pause("approval" if result.output.approvals else "deferred")
            # Saved with the history and never sent to a model, so any process can carry on.
            saved = run.place().without_labels().save()
            result.response.metadata = (result.response.metadata or {}) | {_SAVED: saved}
            if traced.streams:  # `run_stream` has handed out its history already.
                _pauses.note(run, _pause_key(ctx, result.response))

    @contained
    def _start_call(self, traced: _Traced, ctx: Any, request: Any) -> Span | None:
        if ctx.run_step in traced.under_way:
            return None
        call = traced.run.model(request.model.model_name, provider=request.model.system)
        traced.under_way.add(ctx.run_step)
        traced.streams = request.streaming
        traced.lend_to_stream(request.streaming)
        if request.streaming:
            call.set(stream=True)
        return call

    @contained
    def _describe_call(self, traced: _Traced, call: Span, request: Any, response: Any) -> None:
        # A compaction or a rejected attempt is billed within this request. Only this list, which
        # is not public, has their tokens; without it they would go uncounted.
        billed = getattr(request, "_usage_responses", None) or ([response] if response else [])
        for each in billed:
            compacts = len(each.parts) == 1 and each.parts[0].part_kind == "compaction"
            if each is billed[-1] and not compacts:
                call.update(model=each.model_name or None)
                _set_usage(call, each.usage)
                continue
            extra = call.model(each.model_name, provider=each.provider_name)
            extra.set(purpose="compaction" if compacts else "earlier_attempt")
            _set_usage(extra, each.usage)
            extra.end()
            traced.compactions += compacts
        for attempt in (response and response.failed_attempts) or ():
            if attempt.outcome == "error":
                call.model(attempt.model_name, provider=attempt.provider_name).end("failed")

    @contained
    def _start_tool(self, traced: _Traced, ctx: Any, call: Any) -> Span | None:
        if call.tool_call_id in traced.under_way:
            return None
        attempt = ctx.retry + 1 if ctx.retry else None
        tool = traced.run.tool(call.tool_name, call_id=call.tool_call_id, attempt=attempt)
        traced.under_way.add(call.tool_call_id)
        return tool


async def _within(
    span: Span, work: Awaitable[Any], describe: Callable[[Any], None] | None = None
) -> Any:
    result = None
    span.__enter__()
    try:
        result = await work
        return result
    except BaseException as error:
        _note(span, error)
        raise
    finally:
        span.leave()
        if describe:
            describe(result)
        span.end()


def _note(span: Span, error: BaseException) -> None:
    """Pydantic AI also raises to pause, to skip and to cancel."""
    if isinstance(error, _PAUSES):
        span.update(status="paused")
    elif isinstance(error, exceptions.RunCancelled):
        span.update(status="cancelled", code=type(error).__name__)
    elif not isinstance(error, _SHORTCUTS):
        span.update(error=error)


def _pause_key(ctx: Any, response: Any) -> str:
    return "/".join([str(ctx.conversation_id), *(c.tool_call_id for c in response.tool_calls[:1])])


def _is_a_models(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("pydantic_ai.models") for module in modules)


def _set_usage(call: Span, usage: Any) -> None:
    report_usage(
        call,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_reasoning_tokens,
    )
    if usage.cost is not None and (usage.input_tokens or usage.output_tokens):
        call.cost(usage.cost)
