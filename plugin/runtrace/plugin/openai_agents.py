"""Observes the OpenAI Agents SDK through a tracing processor.

An agent is a run. The target of a handoff is a child of the agent that handed off, and a trace
that you named is a workflow run above them.
"""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from runtrace.contract.codes import INVALID_ARGUMENTS, UNKNOWN_TOOL
from runtrace.plugin.adapter import Adapter, contained, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.reading import messages, openai
from runtrace.plugin.reading import openai_agents as reading
from runtrace.plugin.reading.calls import report_refused_tool, report_usage
from runtrace.plugin.tracker import Bounded, Tracker, Work
from runtrace.recorder.spans import Run, Span

require("openai-agents", "0.30.0", "openai-agents")

from agents import tracing  # noqa: E402
from agents.tracing.processors import default_processor  # noqa: E402

_UNNAMED = "Agent workflow"
_MODEL_CALLS = ("response", "generation")
_CODES = {
    "Max turns exceeded": "MaxTurnsExceeded",
    "Guardrail tripwire triggered": "GuardrailTripwireTriggered",
}
_waiting_calls = Bounded[bool](10_000)
"""By trace and call. One that is answered with no span was rejected, whatever the answer says."""


def attach(plugin: Plugin, *, keep_openai_upload: bool = True) -> Adapter:
    """Trace every agent in this process, until `detach()`.

    By default the SDK uploads its own traces, content included, to OpenAI. That is left as it is,
    unless `keep_openai_upload=False` switches it off until `detach()`.
    """
    return _Processor.attach(plugin, keep_openai_upload)


@dataclass
class _Agent:
    run: Run
    pause_key: str
    call: Span | None = None
    """The call that the runner has announced, until one of the SDK's spans takes it over."""
    last_turn: reading.Turn | None = None
    has_called_a_model: bool = False
    has_resumed: bool = False
    waits: bool = False
    decided: tuple[str | None, ...] = ()
    """The calls that had a span before its first model call."""


@dataclass
class _Task:
    """One call of the runner. Its last agent stays open until it ends, for its compaction."""

    agent: _Agent | None = None
    explained_input: int = 0
    explained_output: int = 0

    def explain(self, usage: dict[str, int] | None) -> None:
        """Note tokens of its total that a span accounts for."""
        if usage:
            self.explained_input += usage.get("input_tokens", 0)
            self.explained_output += usage.get("output_tokens", 0)


class _Node(Work):
    """One of the SDK's spans."""

    started = False
    refused = False
    in_turn = False
    is_task = False
    is_the_runners = False
    call_id: str | None = None
    last_child: _Agent | None = None
    model_frame: FrameType | None = None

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
    covers = ("opentelemetry.instrumentation.genai.openai_agents",)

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

    def is_in_model_call(self) -> bool:
        """A model of the host's own has no span, but the runner announces its call."""
        node = self.tracker.get(self.current_key())
        is_announced = node and not node.owns_span and node.agent and node.agent.call
        return bool(is_announced) or super().is_in_model_call()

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
            if node.last_child and node.last_child.run.status == "paused":
                node.span.pause()
                node.span.set(pauseKey=node.last_child.pause_key)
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
        kind, agent = data.type, node.agent
        node.in_turn = kind == "turn" or (kind != "task" and bool(above and above.in_turn))
        node.is_the_runners = bool(agent and above and not above.owns_span)
        if kind == "task":
            node.task, node.is_task = _Task(), True
        elif kind == "agent":
            self._start_agent(node, span)
        elif node.span and kind == "function":
            if agent and not agent.has_called_a_model:  # Only an approval makes a tool come first.
                self._resume(agent, span.trace_id)
            node.own(node.span.tool(data.name))
        elif node.span and kind in _MODEL_CALLS:  # One for each attempt.
            call = None
            if agent and node.is_the_runners:
                call, agent.call = agent.call, None
            node.model_frame = reading.read_request(node.own(call or node.span.model()), data)
            if agent and node.is_the_runners and not agent.last_turn:
                self._note_rejections(agent, node.model_frame, span.trace_id)
        elif node.span and kind == "guardrail":
            node.own(node.span.span(data.name, kind=kind))
        if node.owns_span or kind == "agent":
            node.make_current()

    def _start_agent(self, node: _Node, span: Any) -> None:
        if not (node.above and node.above.is_task):
            node.task = None  # Task spans are switched off for this run.
        caller = node.above
        while caller and not caller.owns_span and caller.above:
            caller = caller.above
        previous = node.task.agent if node.task else None
        parent = previous.run if previous else node.span
        run = self._start_run(span.span_data.name, "agent", parent, span.trace_id)
        if previous:
            previous.run.end()
        node.span, node.agent = run, _Agent(run, f"{span.span_data.name}/{span.trace_id}")
        if not run.has_parent and span.trace_id in self.pauses:  # A rejection runs no tool.
            self._resume(node.agent, span.trace_id)
        if caller:
            caller.last_child = node.agent

    def _note_rejections(self, agent: _Agent, frame: FrameType | None, trace_id: str) -> None:
        """A rejected call runs no tool. Its only sign is its answer in the first prompt."""
        for call in reading.answered_calls(frame):
            was_waiting = _waiting_calls.pop(f"{trace_id}/{call.id}", False)
            if (call.was_refused or was_waiting) and call.id not in agent.decided:
                self._resume(agent, trace_id)
                agent.run.approval(call.name, "rejected", call_id=call.id)

    def _resume(self, agent: _Agent, trace_id: str) -> None:
        if not agent.has_resumed:
            agent.has_resumed = True
            self.pauses.resume(agent.run, trace_id, agent.pause_key)

    @contained
    def on_function_tool_call_id(self, span: Any, call_id: str) -> None:
        if (node := self.tracker.get(span.span_id)) and node.span:
            node.call_id = call_id
            node.span.update(call_id=call_id)

    @contained
    def on_local_tool_start(self, span: Any) -> None:
        if node := self.tracker.get(self.current_key()):
            node.started = True

    @contained
    def on_model_call_start(self, span: Any) -> None:
        if (node := self.tracker.get(span.span_id)) and (agent := node.agent):
            agent.call, agent.has_called_a_model = agent.run.model(), True

    @contained
    def on_model_call_end(self, span: Any, usage: Any) -> None:
        if (node := self.tracker.get(span.span_id)) and node.agent and (call := node.agent.call):
            node.agent.call = None
            openai.read_usage(call, usage)
            call.end()

    @contained
    def on_span_end(self, span: Any) -> None:
        if not (node := self.tracker.pop(span.span_id, None)):
            return
        node.leave()
        data, error = span.span_data, node.raised()
        kind, own = data.type, node.span if node.owns_span else None
        if span.error and span.error["message"] == "Tool not found" and node.agent:
            _report_unknown_tool(node.agent, span.error["data"]["tool_name"])
        if kind == "turn" and node.task:
            node.task.explain(data.usage)
        elif kind == "task" and node.task:
            self._end_task(node, node.task, span, error)
        elif kind in _MODEL_CALLS and own:
            self._read_call(node, own, data, error)
            own.end(
                "failed" if span.error and not isinstance(error, Exception) else None, error=error
            )
        elif kind == "handoff" and node.agent:
            handoff = {"from": data.from_agent, "to": data.to_agent}
            node.agent.run.annotate("agent.handoff", **handoff)
        elif kind == "agent" and node.agent:
            self._end_agent(node, node.agent, span, error)
        elif kind == "function" and own:
            self._read_tool(own, data)
            _end_tool(node, own, span, error)
        elif kind == "guardrail" and own:
            if data.triggered and node.above:
                node.above.refused = True
            own.end(code="triggered" if data.triggered else None, error=error)

    @contained
    def _read_call(self, node: _Node, call: Span, data: Any, error: BaseException | None) -> None:
        turn = reading.read_answer(call, data, node.model_frame)
        node.model_frame = None
        if not (node.is_the_runners and (agent := node.agent)):
            return
        if not agent.last_turn:
            reading.note_input(agent.run, turn)
        agent.last_turn = turn
        if "mcp_approval_request" in turn.answer_types:
            agent.waits = True
            for request in turn.approval_requests():
                agent.run.annotate("approval.requested", toolName=request.name)

    @contained
    def _read_tool(self, tool: Span, data: Any) -> None:
        if data.input is not None and tool.wants("tool.input"):
            tool.content("tool.input", messages.parsed(data.input))
        if data.output is not None and tool.wants("tool.output"):
            tool.content("tool.output", messages.plain(data.output))

    def _end_agent(
        self, node: _Node, agent: _Agent, span: Any, error: BaseException | None
    ) -> None:
        run = agent.run
        if agent.call:
            agent.call.end("failed" if span.error and not error else None, error=error)
        if error:
            run.update(error=error)
        elif span.error and span.error["message"] != "Tool not found":
            run.fail(_CODES.get(span.error["message"], ""))
        elif agent.waits:
            run.pause()
            self.pauses.note(run, span.trace_id, agent.pause_key)
        if node.task:
            node.task.agent = agent
        if run.status == "completed" and agent.last_turn:
            reading.note_output(run, agent.last_turn)
        if not node.task:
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


def _report_unknown_tool(agent: _Agent, name: str) -> None:
    report_refused_tool(agent.run, name, None, None, UNKNOWN_TOOL)


def _end_tool(node: _Node, tool: Span, span: Any, error: BaseException | None) -> None:
    problem = str(((span.error or {}).get("data") or {}).get("error", ""))
    agent, name = node.agent, span.span_data.name
    was_rejected = problem.endswith("was manually rejected by user.")
    if agent and not agent.has_called_a_model:
        agent.decided += (node.call_id,)
        if node.started or was_rejected:
            decision = "rejected" if was_rejected else "approved"
            agent.run.approval(name, decision, call_id=node.call_id)
    if error:
        # The SDK wraps a tool's own exception.
        wrapped = type(error).__name__ == "UserError" and error.__cause__
        tool.end(error=wrapped or error)
    elif node.refused or was_rejected:
        tool.end("cancelled", "rejected")
    elif span.error and span.error["message"] == "Function span cancelled":
        tool.end("cancelled")
    elif span.error:
        is_invalid = "Invalid JSON input" in problem or _is_not_json(span.span_data.input)
        tool.end("failed", INVALID_ARGUMENTS if is_invalid else None)
    elif _awaits_approval(node, span):
        tool.end("paused")
        if agent:
            agent.waits = True
            if not node.last_child:
                _waiting_calls.keep(f"{span.trace_id}/{node.call_id}", True)
                agent.run.annotate("approval.requested", toolName=name, toolCallId=node.call_id)
    else:
        tool.end()


def _is_not_json(arguments: str | None) -> bool:
    return bool(arguments) and messages.parsed(arguments) is arguments


def _awaits_approval(tool: _Node, span: Any) -> bool:
    """The SDK has no marker for it: the span just ends, with no start, error or output."""
    if tool.last_child:
        return tool.last_child.run.status == "paused"
    return tool.is_the_runners and not tool.started and span.span_data.output is None
