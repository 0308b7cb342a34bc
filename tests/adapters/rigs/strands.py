import json
import pickle

from strands import Agent, Snapshot, ToolContext, tool
from strands.models import Model
from strands.multiagent import Swarm

from runtrace.plugin.opentelemetry import attach
from tests.adapters.rigs.script import ANSWER, CACHED, INPUT, OUTPUT, World, prompt
from tests.support.runs import CANARY


class Scripted(Model):
    def __init__(self, world):
        self.world = world
        self.config = {"model_id": "m"}

    def get_config(self):
        return self.config

    update_config = structured_output = None

    async def stream(self, messages, *_, **__):
        blocks = [block for message in messages for block in message["content"]]
        texts = [block["text"] for block in blocks if block.get("text", "").startswith("{")]
        done = sum("toolResult" in block for block in blocks)
        turn = self.world.turn(texts[-1] if texts else prompt(), done, str(blocks))
        yield {"messageStart": {"role": "assistant"}}
        if turn.tool:
            handoff = {"agent_name": "expert", "message": CANARY}
            arguments = handoff if turn.tool == "handoff_to_agent" else turn.arguments
            yield {
                "contentBlockStart": {
                    "start": {"toolUse": {"name": turn.tool, "toolUseId": turn.call_id}}
                }
            }
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(arguments)}}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": ANSWER}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if turn.tool else "end_turn"}}
        if turn.reports_usage:
            # As Bedrock counts: input leaves out what went through the cache.
            usage = {"inputTokens": INPUT - CACHED - turn.cache_writes, "outputTokens": OUTPUT}
            usage |= {"cacheReadInputTokens": CACHED, "cacheWriteInputTokens": turn.cache_writes}
            metrics = {"latencyMs": 9, "timeToFirstByteMs": 3}
            yield {
                "metadata": {"usage": usage | {"totalTokens": INPUT + OUTPUT}, "metrics": metrics}
            }


class Rig:
    attach = staticmethod(attach)

    def __init__(self, model=None):
        self.model = model
        self.world = world = World()

        @tool
        async def lookup(input: str):
            return world.lookup()

        @tool
        async def broken(input: str):
            return world.broken()

        @tool
        async def flaky(input: str):
            return world.flaky()

        @tool
        async def hang(input: str):
            await world.hang()

        @tool(context=True)
        async def guarded(input: str, tool_context: ToolContext):
            return tool_context.interrupt("approval", reason=CANARY)

        @tool
        async def ask_expert(input: str):
            return str(await self.new("expert").invoke_async(input))

        self.tools = [lookup, broken, flaky, hang, guarded, ask_expert]

    def new(self, name="coordinator", **attributes):
        return Agent(
            self.model or Scripted(self.world),
            name=name,
            tools=self.tools,
            callback_handler=None,
            retry_strategy=None,
            trace_attributes={"note": CANARY} | attributes,
        )

    def run(self, text):
        return str(self.new()(text)).strip()

    async def arun(self, text):
        return str(await self.new().invoke_async(text)).strip()

    async def stream(self, text):
        return str([event async for event in self.new().stream_async(text)][-1]["result"]).strip()

    async def abandon(self, text):
        async for event in self.new().stream_async(text):
            if "message" in event:
                break

    def retry(self):
        self.run(prompt("flaky", "flaky"))

    def hand_off(self):
        Swarm([self.new(), self.new("expert")])(
            [{"text": prompt("handoff_to_agent")}], max_handoffs=1
        )

    def pause(self, text):
        agent = self.new(**{"session.id": "conversation"})
        [waiting] = agent(text).interrupts
        return pickle.dumps((agent.take_snapshot(preset="session").to_dict(), waiting.id))

    def resume(self, saved):
        snapshot, waiting = pickle.loads(saved)
        agent = self.new(**{"session.id": "conversation"})
        agent.load_snapshot(Snapshot.from_dict(snapshot))
        return str(
            agent([{"interruptResponse": {"interruptId": waiting, "response": CANARY}}])
        ).strip()
