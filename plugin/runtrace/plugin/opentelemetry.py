"""Folds a framework's own `gen_ai.*` OpenTelemetry spans into runs.

Only names, ids, counts and error types are read. Spans of other kinds leave no trace here.
"""

import sys
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace as api
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

from runtrace.contract.logs import logger
from runtrace.plugin.adapter import Adapter, Tracked, contained, raised_since, report_usage
from runtrace.plugin.core import Plugin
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


class _Node:
    """An open span. Its children go under `span`, which is its own if it has a `kind`."""

    kind: str | None = None
    has_worked = False
    holds_a_call = False
    unanswered: dict[str, Span]
    """A run's tool calls that ended with no result, by the key that their resumption has."""

    def __init__(self, source: Any, above: "_Node | None") -> None:
        self.source = source
        self.above = above
        self.span: Span | None = above.span if above else None
        self.run: _Node | None = above.run if above else None
        self.handling = sys.exception()


class _Processor(Adapter, SpanProcessor):
    def _hook_in(self, provider: TracerProvider) -> None:
        self._nodes = Tracked[_Node]()
        provider.add_span_processor(self)

    def _hook_out(self) -> list[Span]:
        # The SDK cannot remove a processor, so this one stays, and does nothing.
        nodes, self._nodes = list(self._nodes.values()), Tracked()
        return [node.span for node in nodes if node.span]

    def _current(self) -> Span | None:
        node = self._nodes.get(api.get_current_span().get_span_context().span_id)
        return node.span if node else None

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True  # A false answer would keep the SDK from flushing the host's other processors.

    @contained
    def on_start(self, span: Any, parent_context: Any = None) -> None:
        parent = span.parent
        above = self._nodes.get(parent.span_id) if parent else None
        # Some frameworks set attributes only once a span has started, so go by its name too.
        word, _, subject = span.name.partition(" ")
        if word not in _RUNS and word != "execute_tool":
            word, subject = span.attributes.get(_OPERATION, word), ""
        if not (above or word in _RUNS or word in _MODEL_CALLS or word == "execute_tool"):
            return
        node = self._nodes.keep(span.context.span_id, _Node(span, above))
        if word in _RUNS:
            if above:
                self._check_resumption(above)
            node.span = self._start_run(subject or word, _RUNS[word], node)
            node.kind, node.run, node.unanswered = "run", node, {}
        elif word == "execute_tool":
            node.span = (node.span or self._start_run(word, "workflow", node)).tool(subject)
            node.span._ends_its_run |= not node.run
            node.kind = "tool"

    def _start_run(self, name: str, kind: str, node: _Node) -> Run:
        parent = node.source.parent
        ambient = as_traceparent(parent) if parent and not node.span else ""
        return self.plugin._start(name, kind, node.span, ambient, or_nearer=True)

    def _check_resumption(self, tool: _Node) -> None:
        """Only an approval makes a tool the first thing that an agent does."""
        if tool.kind == "tool" and (run := tool.run) and run.span and not run.has_worked:
            run.has_worked = True
            if run.span._kind == "agent":
                self._pauses.resume(run.span._run, _pause_key(run, tool))

    @contained
    def on_end(self, span: Any) -> None:
        node = self._nodes.pop(span.context.span_id, None)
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
        if node.run:
            node.run.has_worked = True
        call = (node.span or self._start_run(attributes[_OPERATION], "workflow", node)).model()
        call._started_at = span.start_time
        if not node.span:
            call._run._started_at, call._ends_its_run = span.start_time, True
        _read_call(call, attributes)
        _read_outcome(call, node, span, attributes)
        call.end()

    def _end_tool(self, node: _Node, tool: Span, span: Any) -> None:
        attributes = span.attributes.copy()
        tool._name = attributes.get("gen_ai.tool.name") or tool._name
        tool._call_id = attributes.get("gen_ai.tool.call.id", "")
        _read_outcome(tool, node, span, attributes)
        self._check_resumption(node)
        if node.run and tool._status in ("paused", "cancelled"):
            node.run.unanswered[_pause_key(node.run, node)] = tool
        tool.end()

    def _end_run(self, node: _Node, run: Run, span: Any) -> None:
        attributes, stopped_by = span.attributes.copy(), _stopped_by(span)
        run._name = attributes.get("gen_ai.agent.name") or run._name
        run._default_session(_session(attributes))
        _read_outcome(run, node, span, attributes)
        waits = stopped_by == "interrupt" or any(
            t._status == "paused" for t in node.unanswered.values()
        )
        if run._status == "completed" and waits:
            run.pause()
            for key, tool in node.unanswered.items():
                tool._status = "paused"
                self._pauses.note(run, key)
        node.run = None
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
    error = raised_since(node.handling)
    is_strands_tool = node.kind == "tool" and "gen_ai.event.end_time" in attributes
    if (error and not isinstance(error, Exception)) or "strands.cancellation.type" in attributes:
        own._status = "cancelled"
    elif span.status.status_code is api.StatusCode.ERROR:
        raised = (each.attributes.get("exception.type") for each in span.events if each.attributes)
        name = attributes.get("error.type") or next(filter(None, raised), "")
        own.fail(name.rpartition(".")[2])
    elif "pydantic_ai.tool.deferral.name" in attributes:
        own._status = "paused"
    elif is_strands_tool and "gen_ai.tool.status" not in attributes:
        own._status = "cancelled"  # Or paused, which only the end of its run tells.


def _read_call(call: Span, attributes: Mapping[str, Any]) -> None:
    get = attributes.get
    call._model = get("gen_ai.request.model") or get("gen_ai.response.model", "")
    call._provider = get("gen_ai.provider.name") or get("gen_ai.system", "")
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
        call._first_chunk = float(seconds)
