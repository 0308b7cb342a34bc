from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
    ToolOutput,
    capabilities,
    models,
)
from pydantic_ai import messages as m
from pydantic_ai.usage import RequestUsage

from runtrace.plugin.pydantic_ai import capability
from tests.adapters.rigs.script import ANSWER, CACHED, INPUT, OUTPUT, REASONING, World, prompt
from tests.support.runs import CANARY


def usage(cache_writes=0):
    reasoning = {"details": {"reasoning_tokens": REASONING}}
    if hasattr(RequestUsage, "output_reasoning_tokens"):
        reasoning = {"output_reasoning_tokens": REASONING}
    return RequestUsage(
        input_tokens=INPUT,
        output_tokens=OUTPUT,
        cache_read_tokens=CACHED,
        cache_write_tokens=cache_writes,
        **reasoning,
    )


@dataclass
class Replayed(models.StreamedResponse):
    whole: m.ModelResponse
    model_name = "m"
    provider_name = provider_url = None
    timestamp = datetime.now(UTC)

    async def _get_event_iterator(self):
        self._usage = self.whole.usage
        yield self._parts_manager.handle_part(vendor_part_id=0, part=self.whole.parts[0])

    async def close_stream(self):
        pass


class Scripted(models.Model):
    model_name = "m"
    system = "scripted"

    def __init__(self, world):
        super().__init__()
        self.world = world

    def reply(self, messages, streamed):
        parts = [part for message in messages for part in message.parts]
        plan = [part.content for part in parts if part.part_kind == "user-prompt"][-1]
        done = sum(part.part_kind in ("tool-return", "retry-prompt") for part in parts)
        turn = self.world.turn(plan, done, (streamed, [getattr(p, "content", None) for p in parts]))
        part = (
            m.ToolCallPart(turn.tool, turn.arguments, turn.call_id)
            if turn.tool
            else m.TextPart(ANSWER)
        )
        used = usage(turn.cache_writes) if turn.reports_usage else RequestUsage()
        return m.ModelResponse([part], usage=used, model_name="m")

    async def request(self, messages, model_settings, model_request_parameters):
        return self.reply(messages, False)

    @asynccontextmanager
    async def request_stream(
        self, messages, model_settings, model_request_parameters, run_context=None
    ):
        yield Replayed(model_request_parameters, self.reply(messages, True))


class Summarising(capabilities.AbstractCapability):
    async def compact_history(self, ctx, request):
        part = m.CompactionPart(CANARY)
        messages = [m.ModelRequest([part]), request.messages[-1]]
        return capabilities.CompactionResult(
            messages=messages, part=part, handler="test", usage=usage(), kept_from=1
        )


class Rig:
    def __init__(self, model=None):
        self.world = World()
        self.model = model or Scripted(self.world)
        self.capabilities = []
        self.build()

    def attach(self, plugin):
        self.capabilities.append(capability(plugin))
        self.tracker = self.capabilities[0].tracker
        self.build()
        return self

    def detach(self):
        for each in self.capabilities:
            each.detach()

    def build(self, *more):
        world = self.world

        def flaky(input: str):
            try:
                return world.flaky()
            except TimeoutError:
                raise ModelRetry(CANARY) from None

        async def lookup(input: str):
            return world.lookup()

        async def hang(input: str):
            await world.hang()

        async def ask_expert(ctx: RunContext, input: str):
            return (await self.expert.run(input, usage=ctx.usage)).output

        async def transfer_to_expert(input: str):
            return (await self.expert.run(prompt())).output

        tools = [flaky, lookup, hang, ask_expert, Tool(lambda input: world.broken(), name="broken")]
        tools.append(Tool(lookup, name="guarded", requires_approval=True))
        shared = {"tools": tools, "capabilities": [*self.capabilities, *more]}
        self.expert = Agent(self.model, name="expert", **shared)
        outputs = [
            str,
            DeferredToolRequests,
            ToolOutput(transfer_to_expert, name="transfer_to_expert"),
        ]
        self.agent = Agent(self.model, name="coordinator", output_type=outputs, **shared)

    def run(self, text):
        return self.agent.run_sync(text, metadata={"note": CANARY}).output

    async def arun(self, text):
        return (await self.agent.run(text)).output

    async def stream(self, text):
        async with self.agent.run_stream_events(text) as events:
            return [event async for event in events][-1].result.output

    async def events(self, text):
        async with self.expert.run_stream(text) as stream:
            yield
            async for piece in stream.stream_text(debounce_by=None):
                yield piece

    async def abandon(self, text):
        async with self.agent.run_stream_events(text) as events:
            async for _ in events:
                break

    def retry(self):
        self.run(prompt("flaky", "flaky"))

    def hand_off(self):
        self.run(prompt("transfer_to_expert"))

    def pause(self, text):
        return self.agent.run_sync(text, conversation_id="conversation").all_messages_json()

    def reject(self, saved):
        self.resume(saved, approved=False)

    def resume(self, saved, approved=True):
        history = m.ModelMessagesTypeAdapter.validate_json(saved)
        approvals = DeferredToolResults(
            approvals={history[-1].tool_calls[0].tool_call_id: approved}
        )
        return self.agent.run_sync(message_history=history, deferred_tool_results=approvals).output

    def compact(self, text=None):
        self.build(capabilities.CompactionThreshold(tokens=50), Summarising())
        history = [
            m.ModelRequest.user_text_prompt(CANARY),
            m.ModelResponse([m.TextPart(CANARY)], usage=usage()),
        ] * 3
        self.agent.run_sync(text or prompt(), message_history=history)
