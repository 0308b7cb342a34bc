"""Observes LangGraph, and LangChain's agents, through a callback handler.

A graph is a run, and each node of your own graphs, and each `@task`, a step. Other chains leave no
span.
"""

import asyncio
import re
from collections.abc import Callable
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any
from uuid import UUID

from runtrace.contract.codes import INVALID_ARGUMENTS, UNKNOWN_TOOL
from runtrace.contract.logs import logger
from runtrace.contract.providers import provider_name
from runtrace.plugin.adapter import Adapter, callers, contained, require
from runtrace.plugin.core import Plugin
from runtrace.plugin.pauses import rejoin
from runtrace.plugin.reading import openai
from runtrace.plugin.reading.calls import report_parameters, report_refused_tool
from runtrace.plugin.reading.messages import note_prompt, plain
from runtrace.plugin.recording import nearer, own_block
from runtrace.plugin.tracker import Bounded, Tracker, Work
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.lineage import Place
from runtrace.recorder.spans import Run, Span

require("langgraph", "1.2.7", "langgraph")

from langchain_core.runnables.config import var_child_runnable_config  # noqa: E402
from langgraph.callbacks import GraphCallbackHandler  # noqa: E402
from langgraph.errors import GraphBubbleUp, ParentCommand  # noqa: E402
from langgraph.types import Command  # noqa: E402

from runtrace.plugin.langgraph_hooks import slot  # noqa: E402
from runtrace.plugin.reading import langchain  # noqa: E402

Metadata = dict[str, Any]
_retrieving: ContextVar[Span | None] = ContextVar("runtrace_retrieval", default=None)
"""LangChain does not make a retriever's run the current one."""
_MODEL_MODULE = re.compile(r"langchain_\w+\.(language_models|chat_models|llms)")
_AGENT_NODE = re.compile(r"model|tools|.+\.(before|after)_(agent|model)")


def attach(plugin: Plugin) -> Adapter:
    """Trace every graph in this process, until `detach()`."""
    return _Handler.attach(plugin)


class _Work(Work):
    """One of LangChain's runs."""

    span: Span
    wrapper: Run | None = None
    """The run that begins and ends with it."""
    inputs: Any = None
    resuming = False
    carrying_on = False
    task = ""
    """Of a node in the outermost graph: a name that it has again when it is resumed."""
    history: int | None = None
    summarised = False
    awaited_tools: tuple[UUID, ...] = ()

    def __init__(self, above: "_Work | None", name: str, metadata: Metadata, root: Run) -> None:
        super().__init__(above)
        if not above:
            self.span = self.wrapper = root
        self.root = root
        self.in_graph: bool = above.in_graph if above else False
        self.tools: langchain.ToolCalls = above.tools if above else langchain.ToolCalls()
        self.name = name
        self.metadata = metadata

    @property
    def pause_key(self) -> str:
        """A thread waits in one place at a time."""
        graph = self.above if self.task and self.above else self
        return f"{graph.name}/{self.metadata.get('thread_id')}"


class _Handler(Adapter, GraphCallbackHandler):
    run_inline = True  # Otherwise each async callback costs a trip to a thread.
    raise_error = True  # Our hooks raise only what is the host's, such as its timeout.
    tracker: Tracker[_Work]
    covers = ("opentelemetry.instrumentation.genai.langchain",)

    def hook_in(self) -> None:
        self._latest = Bounded[Place](1000)  # By pause key, for runs that stop at a breakpoint.
        self._embeddings = _observe_embeddings(self.plugin)
        slot.handler = self

    def hook_out(self) -> None:
        slot.handler = None
        if self._embeddings:
            self._embeddings.detach()

    def current_key(self) -> object:
        manager = (var_child_runnable_config.get() or {}).get("callbacks")
        return getattr(manager, "parent_run_id", None)

    def current(self) -> Span | None:
        span, retrieval = super().current(), _retrieving.get()
        return nearer(span, retrieval) if retrieval and not retrieval.ended else span

    def is_in_model_call(self) -> bool:
        """LangChain does not make a model's run the current one, so only the stack can tell."""
        modules = (frame.f_globals.get("__name__", "") for frame in callers(30))
        return any(map(_MODEL_MODULE.match, modules))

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
        work = self.tracker.keep(run_id, _Work(above, name, metadata, root))
        if above and (block := own_block()):
            work.span = nearer(work.span, block) or work.span
        return work

    # Graphs and their nodes

    @contained
    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None,
        tags: list[str] | None = None, metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, more.get("name") or "chain", metadata)
        work.inputs, above = inputs, work.above
        if above and tags and any(tag.startswith("graph:step:") for tag in tags):
            self._begin_node(work, above, hidden="langsmith:hidden" in tags)
            if isinstance(inputs, dict) and isinstance(inputs.get("messages"), list):
                work.history = len(inputs["messages"])
        elif above and work.in_graph and _is_a_task(work, above):
            work.own(work.span.step(work.name))
        else:
            work.resuming = isinstance(inputs, Command) and inputs.resume is not None
            work.carrying_on = inputs is None
            if work.wrapper:
                _note_input(work.wrapper, inputs)

    def _begin_node(self, node: _Work, graph: _Work, *, hidden: bool) -> None:
        node.in_graph = True
        if not graph.in_graph and (thread := node.metadata.get("thread_id")) is not None:
            node.task = f"{thread}/{node.metadata.get('langgraph_checkpoint_ns')}"
            key = node.pause_key
            if graph.resuming:
                self.pauses.resume(graph.root, node.task, key)
                for each in langchain.decisions(graph.inputs.resume, node.inputs):
                    graph.root.approval(each.tool, each.decision, call_id=each.call_id)
            elif graph.carrying_on and (last := self._latest.get(key)):
                rejoin(graph.root, last, key)
            elif graph.carrying_on:
                graph.root.set(pauseKey=key)
            graph.resuming = graph.carrying_on = False
            self._latest.keep(key, graph.root.place())
        # Nothing says that a chain is a graph until one of its nodes starts.
        if not graph.wrapper:
            run = self._start_run(graph.name, graph.metadata, graph.span, node.name)
            graph.span = graph.wrapper = run
            _note_input(run, graph.inputs)
        run = node.span = graph.wrapper
        if run.kind != "agent" and not hidden:
            node.own(run.step(node.name))

    @contained
    def on_interrupt(self, event: Any) -> None:
        """The only sign of a static breakpoint."""
        if work := self.tracker.get(event.run_id):
            _pause(work)
            if not work.in_graph and "thread_id" in work.metadata and not work.root.ended:
                work.root.set(pauseKey=work.pause_key)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **more: Any) -> None:
        self._end(run_id, _read_outputs, outputs)

    # Models, tools and retrievers

    @contained
    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        provider = provider_name(work.metadata.get("ls_provider"))
        call = work.own(work.span.model(work.metadata.get("ls_model_name"), provider=provider))
        if parameters := more.get("invocation_params"):
            report_parameters(call, parameters)
            work.tools.offer(parameters)
        if work.metadata.get("lc_source") == "summarization":
            call.set(purpose="compaction")
            node = work.above
            while node and node.history is None:
                node = node.above
            if node:
                node.summarised = True
        if call.wants("model.input"):
            note_prompt(call, langchain.conversation(messages[0]))

    on_llm_start = on_chat_model_start  # type: ignore[assignment]

    @contained
    def on_llm_new_token(self, token: Any, *, run_id: UUID, **more: Any) -> None:
        if work := self.tracker.get(run_id):
            work.span.first_chunk()

    def on_llm_end(self, response: Any, *, run_id: UUID, **more: Any) -> None:
        self._end(run_id, _read_answer, response)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        def read_what_was_billed(work: _Work, partial: Any) -> None:
            if partial:
                langchain.read_result(work.span, partial)
            openai.read_billed_error(work.span, error)

        self._end(run_id, read_what_was_billed, more.get("response"), error)

    @contained
    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        tool = work.own(work.span.tool(work.name, call_id=more.get("tool_call_id")))
        if (above := work.above) and _is_on_an_event_loop():
            above.awaited_tools = (*filter(self.tracker.get, above.awaited_tools), run_id)
        work.tools.waiting.pop(more.get("tool_call_id"), None)
        # Not so a model's or a chain's span, which would stay current for a stream's reader.
        work.make_current()
        if tool.wants("tool.input"):
            tool.content("tool.input", plain(more.get("inputs") or input_str))

    def on_tool_end(self, output: Any, *, run_id: UUID, **more: Any) -> None:
        self._end(run_id, _read_tool_output, output)

    @contained
    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, parent_run_id: UUID | None = None,
        metadata: Metadata | None = None, **more: Any,
    ) -> None:  # fmt: skip
        work = self._begin(run_id, parent_run_id, _name(serialized, more), metadata)
        _retrieving.set(work.own(work.span.span(work.name, kind="retrieval")))
        work.make_current()

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **more: Any) -> None:
        self._end(run_id)

    # Endings

    @contained
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if isinstance(error, asyncio.CancelledError) and (work := self.tracker.get(run_id)):
            # Older releases of LangChain say nothing when they cancel a tool.
            for tool_id in work.awaited_tools:
                self._end(tool_id, error=error)
        if not isinstance(error, GraphBubbleUp):
            return self._end(run_id, error=error)
        # LangGraph raises to hand off, and to pause. The root then ends as if nothing happened.
        if not isinstance(error, ParentCommand) and (work := self.tracker.get(run_id)):
            if work.owns_span:
                work.span.update(status="paused")
            _pause(work)
            if work.task and not work.root.ended:
                self.pauses.note(work.root, work.task, work.pause_key)
                for tool in langchain.tools_to_approve(error):
                    work.root.annotate("approval.requested", toolName=tool)
        return self._end(run_id)

    on_tool_error = on_retriever_error = on_chain_error

    @contained
    def _end(
        self,
        run_id: UUID,
        read: Callable[[_Work, Any], None] | None = None,
        result: Any = None,
        error: BaseException | None = None,
    ) -> None:
        if not (work := self.tracker.pop(run_id, None)):
            return
        try:
            if read:
                read(work, result)
        finally:
            work.leave()
            if work.owns_span:
                work.span.end(error=error)
            if work.wrapper:
                if isinstance(error, Exception):  # One branch may pause while another fails.
                    work.wrapper.fail()
                work.wrapper.end(error=error)


def _observe_embeddings(plugin: Plugin) -> Adapter | None:
    """LangChain has no callback for embeddings, so they are seen in OpenAI's client."""
    if not find_spec("langchain_openai"):
        return None
    try:
        from runtrace.plugin.openai import attach_to_embeddings

        return attach_to_embeddings(plugin)
    except Exception as error:  # The [openai] extra is missing, or does not know this client.
        logger.info("runtrace: LangChain's embeddings will not be counted: %s", error)
        return None


def _is_on_an_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError as error:
        reraise_if_hosts(error)
        return False


def _is_a_task(work: _Work, above: _Work) -> bool:
    """A `@task` has no tag to mark it, but a namespace of its own."""
    key = "langgraph_checkpoint_ns"
    namespace = work.metadata.get(key)
    return namespace != above.metadata.get(key) and work.metadata.get("langgraph_node") == work.name


def _note_input(run: Run, inputs: Any) -> None:
    if run.wants("run.input") and inputs is not None:
        given = inputs.resume if isinstance(inputs, Command) else inputs
        run.content("run.input", langchain.state(given, "user"))


def _read_outputs(work: _Work, outputs: Any) -> None:
    if work.summarised and isinstance(outputs, dict):
        # The update is a marker that removes all, the summary, and the messages that are kept.
        kept = len(outputs.get("messages", ())) - 2
        work.span.compacted(removed_messages=work.history and work.history - kept)
    if work.tools.waiting and work.in_graph:
        for call in work.tools.refused_in(outputs):
            code = "Refused" if work.tools.knows(call["name"]) else UNKNOWN_TOOL
            report_refused_tool(work.span, call["name"], call["id"], call["args"], code)
    if work.wrapper and work.wrapper.wants("run.output") and work.wrapper.status != "paused":
        work.wrapper.content("run.output", langchain.state(outputs, "assistant"))


def _read_answer(work: _Work, result: Any) -> None:
    langchain.read_result(work.span, result)
    if work.above and (answer := langchain.first_message(result)):
        work.tools.expect(getattr(answer, "tool_calls", ()))
        for call in getattr(answer, "invalid_tool_calls", ()):
            code = INVALID_ARGUMENTS if work.tools.knows(call["name"]) else UNKNOWN_TOOL
            report_refused_tool(work.above.span, call["name"], call["id"], call["args"], code)


def _read_tool_output(work: _Work, output: Any) -> None:
    is_message = getattr(output, "type", None) == "tool"
    if is_message and output.status == "error":  # The tool handled its own error.
        work.span.fail()
    if work.span.wants("tool.output"):
        work.span.content("tool.output", plain(output.content if is_message else output))


def _pause(work: _Work) -> None:
    """The outermost graph pauses the chains around it too."""
    is_outermost = work.task or not work.in_graph
    for run in (work.span.run, work.root) if is_outermost else (work.span.run,):
        if run.status != "paused" and not run.ended:
            run.pause("interrupt")


def _name(serialized: Any, more: dict[str, Any]) -> str:
    return more.get("name") or (serialized or {}).get("name") or "unnamed"
