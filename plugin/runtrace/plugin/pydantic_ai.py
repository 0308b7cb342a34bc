"""Observes a Pydantic AI agent through a capability.

It listens to no events: any listener would turn the agent's model requests into streaming ones.
"""

import sys
from collections.abc import Awaitable, Callable
from traceback import walk_tb
from typing import Any

from runtrace.plugin.adapter import Pauses, contained, report_usage, require
from runtrace.plugin.core import Plugin
from runtrace.recorder.lineage import NO_LABELS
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


class _Traced:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.under_way: set[object] = set()
        self.compactions = 0
        self.streams = False

    def lend_to_stream(self, streams: bool) -> None:
        """A stream's reader shares the run's context, but what it starts is not the run's work."""
        self.run._in_generator = streams


# Shared, so that an agent which is given two of these capabilities is still traced once.
_traced: dict[object, _Traced] = {}
_pauses = Pauses()


class Capability(AbstractCapability[Any]):
    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.active = True

    def detach(self) -> None:
        """Stop observing the agents that hold this capability."""
        self.active = False

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        if ctx.run_id in _traced or not (run := self._start_run(ctx)):
            return await handler()
        traced = _traced[ctx.run_id] = _Traced(run)
        try:
            return await _within(run, handler(), lambda result: self._end_run(traced, ctx, result))
        finally:
            del _traced[ctx.run_id]

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        traced, work = _traced.get(ctx.run_id), handler(request_context)
        if not (traced and (call := self._start_call(traced, ctx, request_context))):
            return await work
        try:
            return await _within(
                call, work, lambda result: self._end_call(traced, call, request_context, result)
            )
        finally:
            traced.under_way.discard(ctx.run_step)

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
        run._default_session(ctx.conversation_id)
        if last and not saved and ctx.prompt is None and last.tool_calls:
            _pauses.resume(run, _pause_key(ctx, last))
        return run

    @contained
    def _end_run(self, traced: _Traced, ctx: Any, result: Any) -> None:
        run = traced.run
        if result is None:
            _blame_stream(run, sys.exception())
            for _ in range(traced.compactions):
                run.compacted()
            return
        for record in result.compactions:
            kept = record.messages_after - record.kept_from
            run.compacted(removed_messages=record.messages_before - kept)
        if isinstance(result.output, DeferredToolRequests):
            run.pause("approval" if result.output.approvals else "deferred")
            # Saved with the history and never sent to a model, so any process can carry on.
            saved = run._place()._replace(labels=NO_LABELS).save()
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
    def _end_call(self, traced: _Traced, call: Span, request: Any, response: Any) -> None:
        # A compaction or a rejected attempt is billed within this request. Only this list, which
        # is not public, has their tokens; without it they would go uncounted.
        billed = getattr(request, "_usage_responses", None) or ([response] if response else [])
        for each in billed:
            compacts = len(each.parts) == 1 and each.parts[0].part_kind == "compaction"
            if each is billed[-1] and not compacts:
                call._model = each.model_name or call._model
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
    with span:
        try:
            result = await work
        except _PAUSES:
            span.end("paused")
            raise
        except _SHORTCUTS:
            span.end()
            raise
        except exceptions.RunCancelled as error:
            span.end("cancelled", type(error).__name__)
            raise
        finally:
            if describe:
                describe(result)
        return result


def _pause_key(ctx: Any, response: Any) -> str:
    return "/".join([str(ctx.conversation_id), *(c.tool_call_id for c in response.tool_calls[:1])])


def _blame_stream(run: Span, error: BaseException | None) -> None:
    """A stream's error is raised where it is read, and its own wrapper sees only a cancellation."""
    last = next(reversed(run._run._spans.values()), None)
    if last and last._kind == "model" and isinstance(error, Exception):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(module.startswith("pydantic_ai.models") for module in modules):
            last.end()
            last._note_error(error)


def _set_usage(call: Span, usage: Any) -> None:
    report_usage(
        call,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_reasoning_tokens,
    )
    if usage.cost is not None and call._usage:
        call.cost(usage.cost)
