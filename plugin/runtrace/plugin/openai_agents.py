"""Observes the OpenAI Agents SDK through a tracing processor.

An agent is a run. The target of a handoff is a child of the agent that handed off, and a trace
that you named is a workflow run above them.
"""

from dataclasses import dataclass
from typing import Any

from runtrace.plugin.adapter import Adapter, contained, report_usage, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.tracker import Tracker, Work
from runtrace.recorder.spans import Run, Span

require("openai-agents", "0.30.0", "openai-agents")

from agents import tracing  # noqa: E402
from agents.tracing.processors import default_processor  # noqa: E402

_UNNAMED = "Agent workflow"
_CODES = {
    "Max turns exceeded": "MaxTurnsExceeded",
    "Guardrail tripwire triggered": "GuardrailTripwireTriggered",
}


def attach(plugin: Plugin, *, keep_openai_upload: bool = True) -> Adapter:
    """Trace every agent in this process, until `detach()`.

    By default the SDK uploads its own traces, content included, to OpenAI. That is left as it is,
    unless `keep_openai_upload=False` switches it off until `detach()`.
    """
    return _Processor.attach(plugin, keep_openai_upload)


@dataclass
class _Task:
    """One call of the runner. Its last agent stays open until it ends, for its compaction."""

    agent: "_Agent | None" = None
    explained_input: int = 0
    explained_output: int = 0

    def explain(self, usage: dict[str, int] | None) -> None:
        """Note tokens of its total that a span accounts for."""
        if usage:
            self.explained_input += usage.get("input_tokens", 0)
            self.explained_output += usage.get("output_tokens", 0)


class _Agent:
    call: Span | None = None
    has_worked = False
    waits = False

    def __init__(self, run: Run) -> None:
        self.run = run


class _Node(Work):
    """One of the SDK's spans."""

    started = False
    refused = False
    in_turn = False
    is_task = False
    last_child: Run | None = None

    def __init__(self, above: "_Node | None") -> None:
        super().__init__(above)
        self.agent: _Agent | None = above.agent if above else None
        self.task: _Task | None = above.task if above else None

    def abandon(self, code: str) -> None:
        super().abandon(code)
        if self.task and self.task.agent:
            self.task.agent.run.end("cancelled", code)


class _Processor(Adapter, tracing.TracingProcessor):
    tracker: Tracker[_Node]

    def hook_in(self, keep_openai_upload: bool) -> None:
        self._removed = [
            processor
            for processor in tracing.get_trace_processors()
            if not keep_openai_upload and processor is default_processor()
        ]
        for processor in self._removed:
            tracing.remove_trace_processor(processor)
        tracing.add_trace_processor(self)

    def hook_out(self) -> None:
        tracing.remove_trace_processor(self)
        for processor in self._removed:
            tracing.add_trace_processor(processor)

    def current_key(self) -> object:
        span, trace = tracing.get_current_span(), tracing.get_current_trace()
        return span.span_id if span else trace and trace.trace_id

    def shutdown(self) -> None:
        """The plugin drains by itself when the process exits."""

    def force_flush(self) -> None:
        self.recorder.drain(5)

    @contained
    def on_trace_start(self, trace: Any) -> None:
        if trace.name != _UNNAMED:
            node = self.tracker.keep(trace.trace_id, _Node(None))
            node.span = self._start_run(trace.name, "workflow", None, trace.trace_id)

    @contained
    def on_trace_end(self, trace: Any) -> None:
        if (node := self.tracker.pop(trace.trace_id, None)) and node.span:
            if node.last_child and node.last_child.status == "paused":
                node.span.pause()
            node.span.end(error=node.raised())

    def _start_run(self, name: str, kind: str, parent: Span | None, trace_id: str) -> Run:
        run = self.recorder.observed_run(name, kind, parent)
        run.default_session(getattr(tracing.get_current_trace(), "group_id", None))
        if not (run.has_parent or run.continued):
            run.move(trace_id)  # The SDK's saved state carries this id.
        return run

    @contained
    def on_span_start(self, span: Any) -> None:
        above = self.tracker.get(span.parent_id or span.trace_id)
        node, data = self.tracker.keep(span.span_id, _Node(above)), span.span_data
        kind = data.type
        node.in_turn = kind == "turn" or (kind != "task" and bool(above and above.in_turn))
        if kind == "task":
            node.task, node.is_task = _Task(), True
        elif kind == "agent":
            self._start_agent(node, span)
        elif node.span and kind == "function":
            if (agent := node.agent) and not agent.has_worked:
                # Only an approval makes a tool the first thing that an agent does.
                agent.has_worked = True
                self.pauses.resume(agent.run, span.trace_id)
            node.own(node.span.tool(data.name))
        elif node.span and kind in ("response", "generation"):
            is_the_runners = node.agent and node.agent.call and not node.agent.call.ended
            if not is_the_runners:
                node.own(node.span.model())
        elif node.span and kind == "guardrail":
            node.own(node.span.span(data.name, kind=kind))

    def _start_agent(self, node: _Node, span: Any) -> None:
        if not (node.above and node.above.is_task):
            node.task = None  # Task spans are switched off for this run.
        caller = node.above
        while caller and not caller.owns_span and caller.above:
            caller = caller.above
        previous = node.task.agent if node.task else None
        parent = previous.run if previous else node.span
        if previous:
            previous.run.end()
        run = self._start_run(span.span_data.name, "agent", parent, span.trace_id)
        node.span, node.agent = run, _Agent(run)
        if not run.has_parent and span.trace_id in self.pauses:  # A rejection runs no tool.
            self.pauses.resume(run, span.trace_id)
            node.agent.has_worked = True
        if caller:
            caller.last_child = run

    @contained
    def on_function_tool_call_id(self, span: Any, call_id: str) -> None:
        if (node := self.tracker.get(span.span_id)) and node.span:
            node.span.update(call_id=call_id)

    @contained
    def on_local_tool_start(self, span: Any) -> None:
        if node := self.tracker.get(self.current_key()):
            node.started = True

    @contained
    def on_model_call_start(self, span: Any) -> None:
        if (node := self.tracker.get(span.span_id)) and (agent := node.agent):
            agent.call, agent.has_worked = agent.run.model(), True

    @contained
    def on_model_call_end(self, span: Any, usage: Any) -> None:
        if (node := self.tracker.get(span.span_id)) and node.agent and (call := node.agent.call):
            cache = usage.input_tokens_details
            report_usage(
                call,
                usage.input_tokens,
                usage.output_tokens,
                cache.cached_tokens,
                getattr(cache, "cache_write_tokens", 0),
                usage.output_tokens_details.reasoning_tokens,
            )
            call.end()

    @contained
    def on_span_end(self, span: Any) -> None:
        if not (node := self.tracker.pop(span.span_id, None)):
            return
        data, error = span.span_data, node.raised()
        kind = data.type
        if kind == "turn" and node.task:
            node.task.explain(data.usage)
        elif kind == "task" and node.task:
            self._end_task(node, node.task, span, error)
        elif kind in ("response", "generation"):
            self._end_response(node, span, error)
        elif kind == "handoff" and node.agent:
            node.agent.run.annotate(
                "agent.handoff", **{"from": data.from_agent, "to": data.to_agent}
            )
        elif kind == "agent" and node.agent:
            self._end_agent(node, node.agent, span, error)
        elif kind == "function" and node.owns_span and node.span:
            self._end_tool(node, node.span, span, error)
        elif kind == "guardrail" and node.owns_span and node.span:
            if data.triggered and node.above:
                node.above.refused = True
            node.span.end(code="triggered" if data.triggered else None, error=error)

    def _end_response(self, node: _Node, span: Any, error: BaseException | None) -> None:
        call = node.span if node.owns_span else node.agent and node.agent.call
        if not call:
            return
        data = span.span_data
        response = getattr(data, "response", None)
        call.update(
            model=response.model if response else getattr(data, "model", None),
            provider="openai" if data.type == "response" else None,
        )
        if (
            node.agent
            and response
            and any(i.type == "mcp_approval_request" for i in response.output)
        ):
            node.agent.waits = True
        if node.owns_span:
            usage = data.usage or {}
            report_usage(call, usage.get("input_tokens"), usage.get("output_tokens"))
            call.end("failed" if span.error and not error else None, error=error)

    def _end_tool(self, node: _Node, tool: Span, span: Any, error: BaseException | None) -> None:
        problem = str(((span.error or {}).get("data") or {}).get("error", ""))
        if error:
            # The SDK wraps a tool's own exception.
            wrapped = type(error).__name__ == "UserError" and error.__cause__
            tool.end(error=wrapped or error)
        elif node.refused or problem.endswith("was manually rejected by user."):
            tool.end("cancelled", "rejected")
        elif span.error:
            tool.end(
                "cancelled" if span.error["message"] == "Function span cancelled" else "failed"
            )
        elif _awaits_approval(node, span):
            tool.end("paused")
            if node.agent:
                node.agent.waits = True
        else:
            tool.end()

    def _end_agent(
        self, node: _Node, agent: _Agent, span: Any, error: BaseException | None
    ) -> None:
        run = agent.run
        if agent.call:
            agent.call.end("failed" if span.error and not error else None, error=error)
        if error:
            run.update(error=error)
        elif span.error:
            run.fail(_CODES.get(span.error["message"], ""))
        elif agent.waits:
            run.pause()
            self.pauses.note(run, span.trace_id)
        if node.task:
            node.task.agent = agent
        else:
            run.end()

    def _end_task(self, node: _Node, task: _Task, span: Any, error: BaseException | None) -> None:
        usage = span.span_data.usage or {}
        if (above := node.above) and above.task and not above.in_turn:
            above.task.explain(usage)  # An approved tool runs outside any turn.
        if not task.agent:
            return
        run = task.agent.run
        # A compacting session leaves no span. Its tokens are those of the task that no turn used.
        extra_input = usage.get("input_tokens", 0) - task.explained_input
        extra_output = usage.get("output_tokens", 0) - task.explained_output
        if extra_input > 0 and run.status != "failed" and not error:
            call = run.model(provider="openai")
            call.set(purpose="compaction")
            report_usage(call, extra_input, extra_output)
            call.end()
            run.compacted()
        run.end()


def _awaits_approval(tool: _Node, span: Any) -> bool:
    """The SDK has no marker for it: the span just ends, with no start, error or output."""
    if tool.last_child:
        return tool.last_child.status == "paused"
    is_the_runners = bool(tool.agent and tool.above and not tool.above.owns_span)
    return is_the_runners and not tool.started and span.span_data.output is None
