import asyncio
import copy

import openai
import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolCallLimitMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from runtrace.plugin import langgraph
from tests.adapters.rigs import clients, new_rig, total
from tests.adapters.rigs.script import prompt
from tests.adapters.rigs.truth import assert_true_totals
from tests.support.otlp import outline

THREAD = {"configurable": {"thread_id": "t"}}


def graph_of(*edges, breakpoints=(), **nodes):
    graph = StateGraph(MessagesState)
    for name, node in nodes.items():
        graph.add_node(name, node)
    for edge in edges:
        graph.add_edge(*edge)
    return graph.compile(InMemorySaver(), name="g", interrupt_before=list(breakpoints))


def test_nodes_are_steps_and_a_lone_model_call_is_a_run(stack, attached):
    rig = new_rig("langgraph")
    attached(langgraph)
    inner = (
        StateGraph(MessagesState)
        .add_node("check", RunnableLambda(lambda _: {}))
        .add_edge(START, "check")
    )
    graph = (
        StateGraph(MessagesState)
        .add_node("ask", rig.expert)
        .add_node("review", inner.compile(name="qa"))
    )
    graph.add_edge(START, "ask").add_edge("ask", "review").compile(name="desk").invoke(
        rig.inputs(prompt())
    )
    rig.model.invoke(prompt())
    assert outline(stack.spans()) == [
        "invoke_workflow desk",
        "  step ask",
        "    invoke_agent expert",
        "      chat m",
        "  step review",
        "    invoke_workflow qa",
        "      step check",
        "invoke_workflow Model",
        "  chat m",
    ]


def test_detaching_mid_run_leaves_nothing_open(stack, attached):
    rig = new_rig("langgraph")
    rig.world.inside_tool = attached(langgraph).detach
    rig.run(prompt("lookup"))
    assert outline(stack.spans())[0] == "invoke_agent coordinator [cancelled detached]"


def test_a_graph_is_an_agent_by_what_it_is_not_by_its_name_or_surroundings(stack, attached):
    rig = new_rig("langgraph")
    attached(langgraph)

    @tool
    def lookup(input: str):
        """A tool."""
        graph_of((START, "a"), a=lambda _: {}).invoke({"messages": []}, THREAD)
        with stack.plugin.run("mine"):
            create_agent(rig.model).invoke(rig.inputs(prompt()))

    create_agent(rig.model, [lookup], name="a").invoke(
        rig.inputs(prompt("lookup")), {"run_name": "b"}
    )
    assert [line for line in outline(stack.spans()) if "chat" not in line] == [
        "invoke_agent b",
        "  execute_tool lookup",
        "    invoke_workflow g",
        "      step a",
        "    invoke_agent mine",
        "      invoke_agent LangGraph",
    ]


def test_a_failure_beside_a_pause_is_a_failure(stack, attached):
    attached(langgraph)
    graph = graph_of((START, "a"), (START, "b"), a=lambda _: interrupt(1), b=lambda _: {}["key"])
    with pytest.raises(KeyError):
        graph.invoke({"messages": []}, THREAD)
    assert outline(stack.spans())[0] == "invoke_workflow g [failed KeyError]"


def test_a_graph_inside_a_chain_pauses_and_resumes_in_one_trace(stack, attached):
    attached(langgraph)
    chain = RunnableLambda(lambda given: given) | graph_of(
        (START, "a"), a=lambda _: interrupt(1) and {}
    )
    chain.invoke({"messages": []}, THREAD), chain.invoke(Command(resume=1), THREAD)
    spans = stack.spans()
    assert outline(spans)[0] == "invoke_workflow RunnableSequence [paused]"
    assert len({span.trace for span in spans}) == 1


@pytest.mark.parametrize("in_callbacks", [False, True])
def test_a_breakpoint_is_a_pause_and_keeps_one_trace(stack, attached, in_callbacks):
    config = THREAD | {"callbacks": [attached(langgraph)] * in_callbacks}
    graph = graph_of((START, "a"), ("a", "b"), breakpoints=["b"], a=lambda _: {}, b=lambda _: {})
    graph.invoke({"messages": []}, config), graph.invoke(None, config)
    spans = stack.spans()
    assert outline(spans) == [
        "invoke_workflow g [paused]",
        "  step a",
        "  invoke_workflow g",
        "    step b",
    ]
    assert [span.attributes["runtrace.pause.key"] for span in spans if span.run_id] == ["g/t"] * 2


def test_a_cached_answer_costs_no_tokens_and_a_config_can_still_be_copied(stack, attached):
    rig = new_rig("langgraph")
    attached(langgraph)
    rig.model.cache = InMemoryCache()
    chain = RunnableLambda(lambda text, config: copy.deepcopy(config) and text) | rig.model
    for _ in range(3):
        chain.invoke(prompt())
    assert (len(rig.world.requests), total(stack.spans(), "input_tokens")) == (1, 100)


def test_a_breakpoint_in_an_async_call_is_a_pause_too(stack, attached):
    attached(langgraph)
    graph = graph_of((START, "a"), breakpoints=["a"], a=lambda _: {})
    asyncio.run(graph.ainvoke({"messages": []}, THREAD))
    assert outline(stack.spans()) == ["invoke_workflow g [paused]"]


@pytest.mark.parametrize(("answer", "decision"), [("approve", "approved"), ("reject", "rejected")])
def test_an_approval_has_its_tool_and_its_decision(stack, attached, answer, decision):
    rig = new_rig("langgraph")
    attached(langgraph)
    asking = HumanInTheLoopMiddleware({"lookup": True})
    agent = rig.coordinator(middleware=[asking], checkpointer=InMemorySaver())
    agent.invoke(rig.inputs(prompt("lookup")), THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": answer}]}), THREAD)
    paused, resumed = (dict(span.events) for span in stack.spans() if span.run_id)
    assert paused["approval.requested"] == {"gen_ai.tool.name": "lookup"}
    assert resumed["approval.resolved"] == {
        "gen_ai.tool.name": "lookup",
        "gen_ai.tool.call.id": "call_lookup_0",
        "runtrace.approval.decision": decision,
    }
    assert not any(span.is_error for span in stack.spans())


def test_each_attempt_at_a_task_or_a_node_is_a_step(stack, attached):
    attached(langgraph)
    failures = iter([True, False] * 2)
    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=KeyError)

    def flaky(_):
        return {}["key"] if next(failures) else {}

    @entrypoint()
    def flow(given):
        return task(flaky, retry_policy=retry)(given).result()

    flow.invoke(1)
    graph = StateGraph(MessagesState).add_node(flaky, retry_policy=retry).add_edge(START, "flaky")
    graph.compile(name="g").invoke({"messages": []})
    assert outline(stack.spans())[1:] == [
        "  step flow",
        "    step flaky [failed KeyError]",
        "    step flaky",
        "invoke_workflow g",
        "  step flaky [failed KeyError]",
        "  step flaky",
    ]


def test_a_model_call_inside_the_hosts_own_run_is_its_child(stack, attached):
    rig = new_rig("langgraph")
    attached(langgraph)

    def review(_):
        with stack.plugin.run("reviewer"):
            rig.model.invoke(prompt())

    graph_of((START, "a"), a=review).invoke({"messages": []}, THREAD)
    assert outline(stack.spans())[2:] == ["    invoke_agent reviewer", "      chat m"]


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize("tier", ["priority", "flex"])
def test_cached_and_reasoning_tokens_count_in_every_tier(stack, server, attached, protocol, tier):
    attached(langgraph)
    model = clients.langgraph(protocol, server.url, "m", service_tier=tier)
    model.invoke(prompt(cache_writes=30)), list(model.stream(prompt(cache_writes=30)))
    assert_true_totals(stack.spans(), server.served)


def test_a_fallback_and_a_call_that_was_billed_and_then_raised(stack, server, attached):
    attached(langgraph)
    down, spare = (clients.langgraph("chat", server.url, name) for name in ("down", "m"))
    down.with_fallbacks([spare]).invoke(prompt())
    structured = spare.with_structured_output(pydantic.create_model("Shape", x=int))
    with pytest.raises(openai.LengthFinishReasonError):
        structured.invoke(prompt(cut=True, client_raises=True))
    assert_true_totals(stack.spans(), server.served)


def test_an_embedding_inside_a_retriever_is_counted(stack, server, attached):
    attached(langgraph)
    options = {"base_url": f"{server.url}/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="e", check_embedding_ctx_length=False, **options)

    class Finder(BaseRetriever):
        def _get_relevant_documents(self, query):
            embeddings.embed_query(query)
            return []

    Finder().invoke("where")
    spans = stack.spans()
    assert outline(spans) == ["invoke_workflow Finder", "  retrieval Finder", "    embeddings e"]
    assert_true_totals(spans, server.served)


def test_a_call_that_a_middleware_answers_with_an_error_is_refused(stack, server, attached):
    rig = new_rig("langgraph+chat", server)
    attached(langgraph)
    limit = ToolCallLimitMiddleware(run_limit=1)
    rig.coordinator(middleware=[limit]).invoke(rig.inputs(prompt("lookup", "lookup")))
    tools = [line.strip() for line in outline(stack.spans()) if "execute_tool" in line]
    assert tools == ["execute_tool lookup", "execute_tool lookup [failed Refused]"]
