"""Observes LangGraph, and LangChain's agents, through a callback handler.

A graph is a run, and each node of your own graphs a step. Other chains leave no span.
"""

import re
from typing import Any
from uuid import UUID

from runtrace.plugin.adapter import Adapter, contained, report_usage, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.tracker import Bounded, Tracker, Work
from runtrace.recorder.lineage import Place
from runtrace.recorder.spans import Run, Span

require("langgraph", "1.3.6", "langgraph")

from langchain_core.runnables.config import var_child_runnable_config  # noqa: E402
from langchain_core.tracers.context import register_configure_hook  # noqa: E402
from langgraph.callbacks import GraphCallbackHandler  # noqa: E402
from langgraph.errors import GraphBubbleUp, ParentCommand  # noqa: E402
from langgraph.types import Command  # noqa: E402

Metadata = dict[str, Any]
_AGENT_NODE = re.compile(r"model|tools|.+\.(before|after)_(agent|model)")


def attach(plugin: Plugin) -> Adapter:
    """Trace every graph in this process, until `detach()`."""
    return _Handler.attach(plugin)


class _Slot:
    """Stands in for the hook's context variable, whose value would not reach existing threads."""

    handler: "_Handler | None" = None

    def get(self) -> "_Handler | None":
        return self.handler


_slot = _Slot()
register_configure_hook(_slot, True)  # type: ignore[arg-type]


class _Work(Work):
    """One of LangChain's runs."""

    span: Span
    wrapper: Run | None = None
    resuming = False
    carrying_on = False
    task = ""
    history: int | None = None
    summarised = False

    def __init__(self, above: "_Work | None", name: str, metadata: Metadata, root: Run) -> None:
        super().__init__(above)
        if not above:
            self.span = self.wrapper = root
        self.root = root
        self.in_graph: bool = above.in_graph if above else False
        self.name = name
        self.metadata = metadata


class _Handler(Adapter, GraphCallbackHandler):
    run_inline = True  # Otherwise each async callback costs a trip to a thread.
    raise_error = True  # Our hooks raise only what is the host's, such as its timeout.
    tracker: Tracker[_Work]

    def hook_in(self) -> None:
        self._latest = Bounded[Place](1000)  # By thread, for runs that stopped at a breakpoint.
        _slot.handler = self

    def hook_out(self) -> None:
        _slot.handler = None

    def current_key(self) -> object:
        manager = (var_child_runnable_config.get() or {}).get("callbacks")
        return getattr(manager, "parent_run_id", None)

    def _start_run(
        self, name: str, metadata: Metadata, parent: Span | None, node: str = "model"
    ) -> Run:
        # A graph inside an agent inherits that agent's metadata, so its first node must agree.
        is_agent = metadata.get("ls_integration") == "langchain_create_agent"
        kind = "agent" if is_agent and _AGENT_NODE.fullmatch(node) else "workflow"
        run = self.recorder.observed_run(name, kind, parent)
        run.default_session(metadata.get("thread_id"))
        return run

    def _begin(self, run_id: UUID, parent_id: UUID | None, name: str, metadata: Any) -> _Work:
        above, metadata = self.tracker.get(parent_id), metadata or {}
        root = above.root if above else self._start_run(name, metadata, None)
        return self.tracker.keep(run_id, _Work(above, name, metadata, root))

    @contained
    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None,
        tags: list[str] | None = None, metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, more.get("name") or "chain", metadata)
        if work.above and tags and any(tag.startswith("graph:step:") for tag in tags):
            self._begin_node(work, work.above, hidden="langsmith:hidden" in tags)
            if isinstance(inputs, dict) and isinstance(inputs.get("messages"), list):
                work.history = len(inputs["messages"])
        else:
            work.resuming = isinstance(inputs, Command) and inputs.resume is not None
            work.carrying_on = inputs is None

    def _begin_node(self, node: _Work, graph: _Work, *, hidden: bool) -> None:
        node.in_graph = True
        if not graph.in_graph and (thread := node.metadata.get("thread_id")) is not None:
            # A task keeps its namespace when it is resumed, in any process.
            node.task = f"{thread}/{node.metadata.get('langgraph_checkpoint_ns')}"
            last = self._latest.get(thread)
            if graph.resuming:
                self.pauses.resume(graph.root, node.task)
            elif graph.carrying_on and last and not graph.root.has_parent:
                graph.root.link("resumes", traceparent=last.traceparent())
                graph.root.move(last)
            graph.resuming = graph.carrying_on = False
            self._latest.keep(thread, graph.root.place())
        # Nothing says that a chain is a graph until one of its nodes starts.
        if not graph.wrapper:
            graph.span = graph.wrapper = self._start_run(
                graph.name, graph.metadata, graph.span, node.name
            )
        run = node.span = graph.wrapper
        if run.kind != "agent" and not hidden:
            node.own(run.step(node.name))

    @contained
    def on_interrupt(self, event: Any) -> None:
        """Heard only where the handler is also passed in `callbacks`; it covers breakpoints."""
        if work := self.tracker.get(event.run_id):
            _pause(work)

    @contained
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **more: Any) -> None:
        work = self.tracker.get(run_id)
        if work and work.summarised and isinstance(outputs, dict):
            # The update is a marker that removes all, the summary, and the messages that are kept.
            kept = len(outputs.get("messages", ())) - 2
            work.span.compacted(removed_messages=work.history and work.history - kept)
        self._end(run_id)

    @contained
    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        model, provider = work.metadata.get("ls_model_name"), work.metadata.get("ls_provider")
        work.own(work.span.model(model, provider=provider))
        if work.metadata.get("lc_source") == "summarization":
            work.span.set(purpose="compaction")
            node = work.above
            while node and node.history is None:
                node = node.above
            if node:
                node.summarised = True

    on_llm_start = on_chat_model_start  # type: ignore[assignment]

    @contained
    def on_llm_new_token(self, token: Any, *, run_id: UUID, **more: Any) -> None:
        if work := self.tracker.get(run_id):
            work.span.first_chunk()

    @contained
    def on_llm_end(self, response: Any, *, run_id: UUID, **more: Any) -> None:
        self._add_usage(run_id, response)
        self._end(run_id)

    @contained
    def _add_usage(self, run_id: UUID, response: Any) -> None:
        # Each of several candidates repeats the usage of the whole call.
        first = next((each for group in response.generations for each in group), None)
        usage = getattr(getattr(first, "message", None), "usage_metadata", None)
        if not (work := self.tracker.get(run_id)):
            return
        if not usage:  # A completion model, or one that reported nothing.
            counts = (response.llm_output or {}).get("token_usage") or {}
            report_usage(work.span, counts.get("prompt_tokens"), counts.get("completion_tokens"))
        elif usage.get("total_cost") == 0:  # How LangChain marks an answer from its own cache.
            work.span.set(purpose="cached")
            work.span.usage(input_tokens=0, output_tokens=0)
        else:
            cache, output = (
                usage.get("input_token_details", {}),
                usage.get("output_token_details", {}),
            )
            work.span.usage(
                input_tokens=usage.get("input_tokens"),
                output_tokens=usage.get("output_tokens"),
                cache_read_tokens=cache.get("cache_read"),
                cache_write_tokens=cache.get("cache_creation"),
                reasoning_tokens=output.get("reasoning"),
            )

    @contained
    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        work.own(work.span.tool(work.name, call_id=more.get("tool_call_id")))

    @contained
    def on_tool_end(self, output: Any, *, run_id: UUID, **more: Any) -> None:
        # A tool that handles its own error returns a message that says so.
        failed = getattr(output, "type", None) == "tool" and output.status == "error"
        if failed and (work := self.tracker.get(run_id)):
            work.span.fail()
        self._end(run_id)

    @contained
    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        work.own(work.span.span(work.name, kind="memory"))

    @contained
    def on_retriever_end(self, documents: Any, *, run_id: UUID, **more: Any) -> None:
        self._end(run_id)

    @contained
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if more.get("response"):
            self._add_usage(run_id, more["response"])
        if not isinstance(error, GraphBubbleUp):
            return self._end(run_id, error)
        # LangGraph raises to hand off, and to pause. The root then ends as if nothing happened.
        if not isinstance(error, ParentCommand) and (work := self.tracker.get(run_id)):
            if work.owns_span:
                work.span.update(status="paused")
            _pause(work)
            if work.task:
                self.pauses.note(work.root, work.task)
        return self._end(run_id)

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error

    def _end(self, run_id: UUID, error: BaseException | None = None) -> None:
        if work := self.tracker.pop(run_id, None):
            if work.owns_span:
                work.span.end(error=error)
            if work.wrapper:
                if isinstance(error, Exception):  # One branch may pause while another fails.
                    work.wrapper.fail()
                work.wrapper.end(error=error)


def _pause(work: _Work) -> None:
    """A node of the outermost graph pauses the chains around that graph too."""
    for run in (work.span.run, work.root) if work.task else (work.span.run,):
        if run.status != "paused" and not run.ended:
            run.pause("interrupt")


def _name(serialized: Any, more: dict[str, Any]) -> str:
    return more.get("name") or (serialized or {}).get("name") or "unnamed"
