"""Folds a framework's own `gen_ai.*` OpenTelemetry spans into runs.

Spans of other kinds leave no trace here.
"""

import os
from collections.abc import Mapping
from time import time_ns
from typing import Any, NamedTuple

from opentelemetry import trace as api
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

from runtrace.contract.codes import UNKNOWN_TOOL, well_known
from runtrace.contract.logs import logger
from runtrace.plugin.adapter import Adapter, contained, covered_scopes, is_in_observed_call
from runtrace.plugin.core import Plugin
from runtrace.plugin.reading import gen_ai
from runtrace.plugin.recording import nearer, own_block, surroundings
from runtrace.plugin.tracker import Tracker, Work
from runtrace.recorder.otel import as_traceparent
from runtrace.recorder.otel_context import host_span
from runtrace.recorder.spans import Run, Span

_RUNS = {
    "invoke_agent": "agent",
    "invoke_workflow": "workflow",
    "invoke_graph": "workflow",
    "invoke_swarm": "team",
}
_MODEL_CALLS = ("chat", "generate_content", "text_completion", "embeddings")
_TOOL = "execute_tool"
_MEMORY = ("search_memory", "create_memory", "update_memory", "upsert_memory", "delete_memory")
_STRANDS_MEMORY = {
    "memory.search": "search_memory",
    "memory.add": "create_memory",
    "memory.inject": "memory.inject",
    "memory.extract": "memory.extract",
}
_OTHER_KINDS = {"retrieval": "retrieval"} | dict.fromkeys((*_MEMORY, *_STRANDS_MEMORY), "memory")
_OPERATION = "gen_ai.operation.name"


def attach(plugin: Plugin, provider: TracerProvider | None = None) -> Adapter:
    """Add a span processor to `provider`, or to the global one, until `detach()`.

    Call it after your own OpenTelemetry set-up: if there is no global provider, this installs one.
    """
    if provider is None and isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
        # Recorded even under a request that is not sampled, since every run is to be exported.
        record = sampling.StaticSampler(sampling.Decision.RECORD_ONLY)
        sampler = sampling.ParentBased(
            sampling.ALWAYS_ON, remote_parent_not_sampled=record, local_parent_not_sampled=record
        )
        api.set_tracer_provider(TracerProvider(sampler))
    chosen = provider or api.get_tracer_provider()
    if not hasattr(chosen, "add_span_processor"):
        raise TypeError("the tracer provider takes no span processors; pass an SDK TracerProvider")
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        logger.warning("runtrace: OTEL_SDK_DISABLED is true, so all runs of frameworks go unseen")
    elif dropped := _what_it_drops(getattr(chosen, "sampler", sampling.ALWAYS_ON)):
        logger.warning("runtrace: the tracer provider's sampler drops %s, which go unseen", dropped)
    return _Processor.attach(plugin, chosen)


def _what_it_drops(sampler: sampling.Sampler) -> str:
    """Asks it, since a sampler may be any class. A ratio is known by the highest trace id."""
    highest = 2**128 - 1
    unsampled = api.NonRecordingSpan(api.SpanContext(highest, 1, is_remote=True))
    for parent, runs in ((api.INVALID_SPAN, "runs"), (unsampled, "runs in unsampled requests")):
        context = api.set_span_in_context(parent)
        decision = sampler.should_sample(context, highest, "invoke_agent").decision
        if decision is sampling.Decision.DROP:
            return runs
    return ""


class _Unanswered(NamedTuple):
    """A tool call that stopped with no result. Only its run's end tells whether it paused."""

    tool: Span
    ended_at: int
    node: "_Node"


class _Node(Work):
    """An open span."""

    role: str | None = None
    """"run", "tool" or "other", if it has a span of ours from its start."""
    has_worked = False
    holds_a_call = False
    is_anothers = False
    """Another adapter, or the host, records the call that it is part of."""
    unanswered: list[_Unanswered]

    def __init__(self, above: "_Node | None", source: Any, operation: str) -> None:
        super().__init__(above)
        self.source = source
        self.operation = operation
        self.agent: _Node | None = above.agent if above else None
        """The nearest node that is a run."""

    def outer_calls(self) -> "list[_Node]":
        """The spans between it and the nearest run or tool, any of which may be the same call."""
        outer: list[_Node] = []
        above = self.above
        while above and not above.role:
            outer.append(above)
            above = above.above
        return outer


class _Processor(Adapter, SpanProcessor):
    tracker: Tracker[_Node]

    def hook_in(self, provider: TracerProvider) -> None:
        provider.add_span_processor(self)

    def hook_out(self) -> None:
        """The SDK cannot remove a processor, so this one stays, and does nothing."""

    def current_key(self) -> object:
        return host_span().get_span_context().span_id

    def is_in_model_call(self) -> bool:
        node = self.tracker.get(self.current_key())
        nodes = [node, *node.outer_calls()] if node and not node.role else []
        return any(each.operation in _MODEL_CALLS for each in nodes)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True  # A false answer would keep the SDK from flushing the host's other processors.

    @contained
    def on_start(self, span: Any, parent_context: Any = None) -> None:
        # Not `span.parent`, which may be one of ours.
        above = self.tracker.get(host_span(parent_context).get_span_context().span_id)
        # Some frameworks set attributes only once a span has started, so go by its name too.
        word, _, subject = span.name.partition(" ")
        if word not in _RUNS and word != _TOOL:
            stated = span.attributes.get(_OPERATION, word)
            word, subject = stated, subject if stated == word else ""
        is_known = word in _RUNS or word in _MODEL_CALLS or word in _OTHER_KINDS or word == _TOOL
        if not (above or is_known) or span.instrumentation_scope.name in covered_scopes:
            return
        node = self.tracker.keep(span.context.span_id, _Node(above, span, word))
        if not is_known:
            return
        under = nearer(node.span, own_block()) if node.span else surroundings().span
        if word in _RUNS:
            if above:
                self._check_resumption(above)
            node.span = self._start_run(subject or word, _RUNS[word], under, parent_context)
            node.role, node.agent, node.unanswered = "run", node, []
        elif word in _MODEL_CALLS:
            node.span, node.is_anothers = under, is_in_observed_call(but=self)
        elif word == _TOOL and span.kind is api.SpanKind.SERVER and under and under.kind == "tool":
            node.span = under  # An MCP server in this process, serving the call that we have.
        elif word == _TOOL:
            under = under or node.hold(self._start_run(word, "workflow", None, parent_context))
            node.span, node.role = under.tool(subject), "tool"
        elif under:
            kind = _OTHER_KINDS[word]
            name = (subject or word) if kind == "retrieval" else _STRANDS_MEMORY.get(word, word)
            node.span, node.role = under.span(name, kind=kind), "other"

    def _start_run(self, name: str, kind: str, under: Span | None, context: Any) -> Run:
        parent = host_span(context).get_span_context()
        is_ambient = parent.is_valid and parent.span_id not in self.tracker
        ambient = as_traceparent(parent) if is_ambient else ""
        return self.recorder.observed_run(name, kind, under, ambient=ambient)

    def _check_resumption(self, tool: _Node) -> None:
        """Only an approval makes a tool the first thing that an agent does."""
        agent = tool.agent
        if tool.role == "tool" and agent and agent.span and not agent.has_worked:
            agent.has_worked = True
            if agent.span.kind == "agent":
                self.pauses.resume(
                    agent.span.run, _key_of_one_pause(agent, tool), _pause_key(agent, tool)
                )

    @contained
    def on_end(self, span: Any) -> None:
        if not (node := self.tracker.pop(span.context.span_id, None)):
            return
        attributes = span.attributes.copy()
        if node.role == "run" and isinstance(node.span, Run):
            self._end_run(node, node.span, span, attributes)
        elif node.role == "tool" and node.span:
            self._end_tool(node, node.span, span, attributes)
        elif node.role and node.span:
            _read_outcome(node.span, node, span, attributes)
            node.span.end()
        elif attributes.get(_OPERATION) in _MODEL_CALLS and not node.is_anothers:
            self._add_call(node, span, attributes)
        elif node.span and span.name.startswith("compact_events"):
            node.span.compacted(removed_messages=attributes.get("gen_ai.compaction.event_count"))

    @contained
    def _read(self, reader: Any, *arguments: Any) -> None:
        """What cannot be read must not keep a span from ending."""
        reader(*arguments)

    def _add_call(self, node: _Node, span: Any, attributes: Mapping[str, Any]) -> None:
        """At its end, since a framework's span and its client's may be one call, and count once."""
        outer = node.outer_calls()
        operations = (each.source.attributes.get(_OPERATION) for each in outer)
        is_bare = not gen_ai.has_usage(attributes)
        if node.holds_a_call or (is_bare and any(each in _MODEL_CALLS for each in operations)):
            return
        for each in outer:
            each.holds_a_call = True
        if node.agent:
            node.agent.has_worked = True
        operation, started_at = attributes[_OPERATION], span.start_time
        ambient = as_traceparent(span.parent) if span.parent and not node.span else ""
        under = node.span or node.hold(
            self.recorder.observed_run(
                operation, "workflow", ambient=ambient, started_at=started_at
            )
        )
        call = under.model(started_at=started_at)
        if operation == "embeddings":
            call.set(operation=operation)
        self._read(gen_ai.read_call, call, span, attributes)
        _read_outcome(call, node, span, attributes)
        node.end(call)

    def _end_tool(self, node: _Node, tool: Span, span: Any, attributes: Mapping[str, Any]) -> None:
        get, agent = attributes.get, node.agent
        tool.update(name=get("gen_ai.tool.name"), call_id=get("gen_ai.tool.call.id"))
        _read_outcome(tool, node, span, attributes)
        if (span.status.description or "").startswith("Unknown tool: "):  # Strands' words.
            tool.update(name="unknown", code=UNKNOWN_TOOL)
        self._read(gen_ai.read_tool_content, tool, span)
        self._check_resumption(node)
        if agent and agent.span and not agent.span.ended and tool.status in ("paused", "cancelled"):
            agent.unanswered.append(_Unanswered(tool, time_ns(), node))
        else:
            node.end(tool)

    def _end_run(self, node: _Node, run: Run, span: Any, attributes: Mapping[str, Any]) -> None:
        stopped_by = gen_ai.stopped_by(span)
        run.update(name=attributes.get("gen_ai.agent.name"))
        run.default_session(_session(attributes))
        _read_outcome(run, node, span, attributes)
        self._read(gen_ai.read_run_content, run, span)
        deferred = any(each.tool.status == "paused" for each in node.unanswered)
        waits = run.status == "completed" and (deferred or stopped_by == "interrupt")
        if waits:
            run.pause()
        while node.unanswered:
            tool, ended_at, its = node.unanswered.pop()
            tool.end("paused" if waits else None, ended_at=ended_at)
            if waits:
                self.pauses.note(run, _key_of_one_pause(node, its), _pause_key(node, its))
                get = its.source.attributes.get
                name, call_id = get("gen_ai.tool.name"), get("gen_ai.tool.call.id")
                run.annotate("approval.requested", toolName=name, toolCallId=call_id)
        node.agent = None  # Or it would refer to itself, and wait for the garbage collector.
        run.end("cancelled" if stopped_by == "cancelled" else None)


def _key_of_one_pause(run: _Node, tool: _Node) -> str:
    call_id = tool.source.attributes.get("gen_ai.tool.call.id")
    return f"{run.source.name}/{_session(run.source.attributes)}/{call_id}"


def _pause_key(run: _Node, tool: _Node) -> str:
    session = _session(run.source.attributes)
    return f"{run.source.name}/{session}" if session else _key_of_one_pause(run, tool)


def _session(attributes: Mapping[str, Any]) -> Any:
    return attributes.get("gen_ai.conversation.id") or attributes.get("session.id")


def _read_outcome(own: Span, node: _Node, span: Any, attributes: Mapping[str, Any]) -> None:
    error = node.raised()
    is_strands_tool = node.role == "tool" and "gen_ai.event.end_time" in attributes
    if (error and not isinstance(error, Exception)) or "strands.cancellation.type" in attributes:
        own.update(status="cancelled")
    elif span.status.status_code is api.StatusCode.ERROR:
        raised = (each.attributes.get("exception.type") for each in span.events if each.attributes)
        name = (attributes.get("error.type") or next(filter(None, raised), "")).rpartition(".")[2]
        words = span.status.description or ""
        own.fail(well_known(name, words) or name)
        if words:
            own.content("error.message", words)
    elif "pydantic_ai.tool.deferral.name" in attributes:
        own.update(status="paused")
    elif is_strands_tool and "gen_ai.tool.status" not in attributes:
        own.update(status="cancelled")  # Or paused, which only the end of its run tells.
