"""Folds a framework's own `gen_ai.*` OpenTelemetry spans into runs.

Only names, ids, counts and error types are read. Spans of other kinds leave no trace here.
"""

from collections.abc import Mapping
from time import time_ns
from typing import Any, NamedTuple

from opentelemetry import trace as api
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

from runtrace.contract.logs import logger
from runtrace.plugin.adapter import Adapter, contained, report_usage
from runtrace.plugin.core import Plugin
from runtrace.plugin.tracker import Tracker, Work
from runtrace.recorder.lineage import as_traceparent
from runtrace.recorder.spans import Run, Span

_RUNS = {
    "invoke_agent": "agent",
    "invoke_workflow": "workflow",
    "invoke_graph": "workflow",
    "invoke_swarm": "team",
}
_MODEL_CALLS = ("chat", "generate_content", "text_completion", "embeddings")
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
    if isinstance(
        getattr(chosen, "sampler", None),
        sampling.ParentBasedTraceIdRatio | sampling.TraceIdRatioBased,
    ):
        logger.warning("runtrace: the tracer provider samples, so the runs that it drops go unseen")
    return _Processor.attach(plugin, chosen)


class _Unanswered(NamedTuple):
    """A tool call that stopped with no result. Only its run's end tells whether it paused."""

    tool: Span
    ended_at: int
    pause_key: str


class _Node(Work):
    """An open span."""

    kind: str | None = None
    has_worked = False
    holds_a_call = False
    unanswered: list[_Unanswered]

    def __init__(self, above: "_Node | None", source: Any) -> None:
        super().__init__(above)
        self.source = source
        self.agent: _Node | None = above.agent if above else None
        """The nearest node that is a run."""


class _Processor(Adapter, SpanProcessor):
    tracker: Tracker[_Node]

    def hook_in(self, provider: TracerProvider) -> None:
        provider.add_span_processor(self)

    def hook_out(self) -> None:
        """The SDK cannot remove a processor, so this one stays, and does nothing."""

    def current_key(self) -> object:
        return api.get_current_span().get_span_context().span_id

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True  # A false answer would keep the SDK from flushing the host's other processors.

    @contained
    def on_start(self, span: Any, parent_context: Any = None) -> None:
        parent = span.parent
        above = self.tracker.get(parent.span_id) if parent else None
        # Some frameworks set attributes only once a span has started, so go by its name too.
        word, _, subject = span.name.partition(" ")
        if word not in _RUNS and word != "execute_tool":
            word, subject = span.attributes.get(_OPERATION, word), ""
        if not (above or word in _RUNS or word in _MODEL_CALLS or word == "execute_tool"):
            return
        node = self.tracker.keep(span.context.span_id, _Node(above, span))
        if word in _RUNS:
            if above:
                self._check_resumption(above)
            node.span = self._start_run(subject or word, _RUNS[word], node)
            node.kind, node.agent, node.unanswered = "run", node, []
        elif word == "execute_tool":
            node.span = (node.span or self._start_run(word, "workflow", node)).tool(subject)
            node.kind = "tool"

    def _start_run(self, name: str, kind: str, node: _Node, started_at: int = 0) -> Run:
        parent = node.source.parent
        ambient = as_traceparent(parent) if parent and not node.span else ""
        return self.recorder.observed_run(
            name, kind, node.span, ambient=ambient, started_at=started_at
        )

    def _check_resumption(self, tool: _Node) -> None:
        """Only an approval makes a tool the first thing that an agent does."""
        if tool.kind == "tool" and (run := tool.agent) and run.span and not run.has_worked:
            run.has_worked = True
            if run.span.kind == "agent":
                self.pauses.resume(run.span.run, _pause_key(run, tool))

    @contained
    def on_end(self, span: Any) -> None:
        node = self.tracker.pop(span.context.span_id, None)
        if not node:
            return
        if node.kind == "run" and isinstance(node.span, Run):
            self._end_run(node, node.span, span)
        elif node.kind == "tool" and node.span:
            self._end_tool(node, node.span, span)
        elif (attributes := span.attributes.copy()).get(_OPERATION) in _MODEL_CALLS:
            self._add_call(node, span, attributes)
        elif node.span and span.name.startswith("compact_events"):
            node.span.compacted(removed_messages=attributes.get("gen_ai.compaction.event_count"))

    def _add_call(self, node: _Node, span: Any, attributes: Mapping[str, Any]) -> None:
        """At its end, since a framework's span and its client's may be one call, and count once."""
        outer, above = [], node.above
        while above and not above.kind:
            outer.append(above)
            above = above.above
        has_usage = (
            "gen_ai.usage.input_tokens" in attributes or "gen_ai.usage.prompt_tokens" in attributes
        )
        operations = (each.source.attributes.get(_OPERATION) for each in outer)
        if node.holds_a_call or (
            not has_usage and any(each in _MODEL_CALLS for each in operations)
        ):
            return
        for each in outer:
            each.holds_a_call = True
        if node.agent:
            node.agent.has_worked = True
        operation, started_at = attributes[_OPERATION], span.start_time
        under = node.span or self._start_run(operation, "workflow", node, started_at)
        call = under.model(started_at=started_at)
        _read_call(call, attributes)
        _read_outcome(call, node, span, attributes)
        call.end()
        if not node.span:
            under.end()

    def _end_tool(self, node: _Node, tool: Span, span: Any) -> None:
        attributes = span.attributes.copy()
        get = attributes.get
        tool.update(name=get("gen_ai.tool.name"), call_id=get("gen_ai.tool.call.id"))
        _read_outcome(tool, node, span, attributes)
        self._check_resumption(node)
        agent = node.agent
        if agent and agent.span and not agent.span.ended and tool.status in ("paused", "cancelled"):
            agent.unanswered.append(_Unanswered(tool, time_ns(), _pause_key(agent, node)))
            return
        tool.end()
        if not (node.above and node.above.span):  # Its run is there only to hold it.
            tool.run.end()

    def _end_run(self, node: _Node, run: Run, span: Any) -> None:
        attributes, stopped_by = span.attributes.copy(), _stopped_by(span)
        run.update(name=attributes.get("gen_ai.agent.name"))
        run.default_session(_session(attributes))
        _read_outcome(run, node, span, attributes)
        deferred = any(each.tool.status == "paused" for each in node.unanswered)
        waits = run.status == "completed" and (deferred or stopped_by == "interrupt")
        if waits:
            run.pause()
        for each in node.unanswered:
            each.tool.end("paused" if waits else None, ended_at=each.ended_at)
            if waits:
                self.pauses.note(run, each.pause_key)
        node.agent = None  # Or it would refer to itself, and wait for the garbage collector.
        run.end("cancelled" if stopped_by == "cancelled" else None)


def _pause_key(run: _Node, tool: _Node) -> str:
    call_id = tool.source.attributes.get("gen_ai.tool.call.id")
    return f"{run.source.name}/{_session(run.source.attributes)}/{call_id}"


def _session(attributes: Mapping[str, Any]) -> Any:
    return attributes.get("gen_ai.conversation.id") or attributes.get("session.id")


def _stopped_by(span: Any) -> Any:
    """Strands says why an agent stopped only in its last event."""
    events = span.events
    return (events[-1].attributes or {}).get("finish_reason") if events else None


def _read_outcome(own: Span, node: _Node, span: Any, attributes: Mapping[str, Any]) -> None:
    error = node.raised()
    is_strands_tool = node.kind == "tool" and "gen_ai.event.end_time" in attributes
    if (error and not isinstance(error, Exception)) or "strands.cancellation.type" in attributes:
        own.update(status="cancelled")
    elif span.status.status_code is api.StatusCode.ERROR:
        raised = (each.attributes.get("exception.type") for each in span.events if each.attributes)
        name = attributes.get("error.type") or next(filter(None, raised), "")
        own.fail(name.rpartition(".")[2])
    elif "pydantic_ai.tool.deferral.name" in attributes:
        own.update(status="paused")
    elif is_strands_tool and "gen_ai.tool.status" not in attributes:
        own.update(status="cancelled")  # Or paused, which only the end of its run tells.


def _read_call(call: Span, attributes: Mapping[str, Any]) -> None:
    get = attributes.get
    call.update(
        model=get("gen_ai.request.model") or get("gen_ai.response.model"),
        provider=get("gen_ai.provider.name") or get("gen_ai.system"),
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
    milliseconds = get("gen_ai.server.time_to_first_token", 0)  # Strands' name, and its unit.
    if seconds := get("gen_ai.response.time_to_first_chunk") or milliseconds / 1000:
        call.update(time_to_first_chunk=float(seconds))
