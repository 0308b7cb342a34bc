import pickle

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from runtrace.plugin.langgraph import attach
from tests.adapters.rigs.script import ANSWER, CACHED, INPUT, OUTPUT, REASONING, World, prompt
from tests.support.runs import CANARY


class Model(BaseChatModel):
    world: object
    model: str = "m"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def reply(self, messages, streamed):
        humans = [m.content for m in messages if isinstance(m, HumanMessage)]
        plan = next((text for text in reversed(humans) if text.startswith("{")), prompt())
        done = sum(isinstance(message, ToolMessage) for message in messages)
        turn = self.world.turn(plan, done, (streamed, [m.content for m in messages]))
        usage = {
            "input_tokens": INPUT,
            "output_tokens": OUTPUT,
            "total_tokens": INPUT + OUTPUT,
            "input_token_details": {"cache_read": CACHED, "cache_creation": turn.cache_writes},
            "output_token_details": {"reasoning": REASONING},
        }
        calls = (
            [{"name": turn.tool, "args": turn.arguments, "id": turn.call_id}] if turn.tool else []
        )
        return {
            "content": ANSWER,
            "tool_calls": calls,
            "usage_metadata": usage if turn.reports_usage else None,
        }

    def _generate(self, messages, *_, **__):
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage(**self.reply(messages, False)))]
        )

    async def _agenerate(self, messages, **_):
        return self._generate(messages)

    def _stream(self, messages, *_, **__):
        yield ChatGenerationChunk(message=AIMessageChunk(**self.reply(messages, True)))


class Rig:
    attach = staticmethod(attach)

    def __init__(self, model=None):
        self.world = world = World()
        self.model = model or Model(world=world)
        self.saver = InMemorySaver()

        def tool(name, action, awaited=None):
            async def coroutine(input: str):
                return await awaited(input)

            def function(input: str):
                return action(input)

            return StructuredTool.from_function(function, awaited and coroutine, name, "A tool.")

        async def ask_expert(text):
            return self.answer(await expert.ainvoke(self.inputs(text)))

        def hand_off(_):
            return Command(
                goto="expert", graph=Command.PARENT, update={"messages": [HumanMessage(prompt())]}
            )

        self.tools = [
            tool("lookup", lambda _: world.lookup()),
            tool("broken", lambda _: world.broken()),
            tool("flaky", lambda _: world.flaky()),
            tool("hang", None, lambda _: world.hang()),
            tool("guarded", lambda _: interrupt(CANARY)),
            tool(
                "ask_expert", lambda text: self.answer(expert.invoke(self.inputs(text))), ask_expert
            ),
            tool("transfer_to_expert", hand_off),
        ]
        self.expert = expert = create_agent(self.model, self.tools, name="expert")
        self.agent = self.coordinator()

    def coordinator(self, **options):
        return create_agent(self.model, self.tools, name="coordinator", **options)

    def inputs(self, text):
        return {"messages": [HumanMessage(text)]}

    def answer(self, state):
        return state["messages"][-1].text

    def run(self, text):
        return self.answer(self.agent.invoke(self.inputs(text), {"metadata": {"note": CANARY}}))

    async def arun(self, text):
        return self.answer(await self.agent.ainvoke(self.inputs(text)))

    async def stream(self, text):
        events = self.agent.astream(self.inputs(text), stream_mode=["messages", "values"])
        return self.answer([value async for mode, value in events if mode == "values"][-1])

    def events(self, text):
        return self.agent.astream(self.inputs(text), stream_mode="messages")

    async def abandon(self, text):
        async for _ in self.agent.astream(self.inputs(text)):
            break

    def retry(self):
        retrying = ToolRetryMiddleware(initial_delay=0, jitter=False)
        self.coordinator(middleware=[retrying]).invoke(self.inputs(prompt("flaky")))

    def hand_off(self):
        graph = StateGraph(MessagesState).add_edge(START, "coordinator")
        graph.add_node("coordinator", self.agent).add_node("expert", self.expert)
        graph.compile(name="desk").invoke(self.inputs(prompt("transfer_to_expert")))

    def pause(self, text):
        config = {"configurable": {"thread_id": "conversation"}}
        self.coordinator(checkpointer=self.saver).invoke(self.inputs(text), config)
        stores = (self.saver.storage, self.saver.writes, self.saver.blobs)
        return pickle.dumps([dict(store) for store in stores])

    def resume(self, saved):
        saver = InMemorySaver()
        for store, content in zip(
            (saver.storage, saver.writes, saver.blobs), pickle.loads(saved), strict=True
        ):
            store.update(content)
        config = {"configurable": {"thread_id": "conversation"}}
        return self.answer(
            self.coordinator(checkpointer=saver).invoke(Command(resume=CANARY), config)
        )

    def compact(self):
        summarising = SummarizationMiddleware(
            self.model, trigger=("messages", 5), keep=("messages", 1)
        )
        history = [kind(CANARY) for kind in (HumanMessage, AIMessage) * 3]
        history.append(HumanMessage(prompt()))
        self.coordinator(middleware=[summarising]).invoke({"messages": history})
