import asyncio
import json

import httpx2
from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
    set_trace_processors,
)
from openai import AsyncOpenAI

from runtrace.plugin.openai_agents import attach
from tests.adapters.rigs.clients import SETTINGS
from tests.adapters.rigs.script import (
    ANSWER,
    CACHED,
    INPUT,
    OUTPUT,
    REASONING,
    ModelDown,
    World,
    prompt,
)
from tests.support.runs import CANARY

set_trace_processors([])  # The SDK's own upload.


def usage(cache_writes=0):
    return {
        "input_tokens": INPUT,
        "output_tokens": OUTPUT,
        "total_tokens": INPUT + OUTPUT,
        "input_tokens_details": {"cached_tokens": CACHED, "cache_write_tokens": cache_writes},
        "output_tokens_details": {"reasoning_tokens": REASONING},
    }


class Rig:
    attach = staticmethod(attach)

    def __init__(self, model=None):
        self.world = world = World()
        transport = httpx2.AsyncClient(transport=httpx2.MockTransport(self.serve))
        self.client = AsyncOpenAI(
            api_key="none", base_url="http://127.0.0.1/v1", http_client=transport, max_retries=0
        )
        self.model = model or OpenAIResponsesModel("m", self.client)

        def tool(name, action, **options):
            async def call(input: str):
                result = action()
                return await result if asyncio.iscoroutine(result) else result

            return function_tool(call, name_override=name, **options)

        tools = [
            tool("lookup", world.lookup),
            tool("broken", world.broken, failure_error_function=None),
            tool("flaky", world.flaky),
            tool("hang", world.hang),
            tool("guarded", world.lookup, needs_approval=True),
        ]
        shared = {
            "model": self.model,
            "model_settings": ModelSettings(include_usage=True, **SETTINGS),
        }
        self.expert = expert = Agent("expert", tools=tools, **shared)
        tools = [*tools, expert.as_tool("ask_expert", "A tool.")]
        self.agent = Agent("coordinator", tools=tools, handoffs=[expert], **shared)

    def serve(self, request):
        body = json.loads(request.content)
        if request.url.path.endswith("/compact"):
            item = {"type": "compaction", "id": "cmp", "encrypted_content": CANARY}
            answer = {"id": "c", "object": "response.compaction", "created_at": 1, "output": [item]}
            return httpx2.Response(200, json=answer | {"usage": usage()})
        plan = [item["content"] for item in body["input"] if item.get("role") == "user"][-1]
        done = sum(item.get("type") == "function_call_output" for item in body["input"])
        try:
            turn = self.world.turn(plan, done, body)
        except ModelDown:
            return httpx2.Response(500, json={"error": {"message": CANARY}})
        text = {"type": "output_text", "text": ANSWER, "annotations": []}
        item = {"type": "message", "id": "msg", "role": "assistant", "content": [text]}
        if turn.tool:
            arguments = "{}" if turn.tool.startswith("transfer") else json.dumps(turn.arguments)
            item = {
                "type": "function_call",
                "name": turn.tool,
                "call_id": turn.call_id,
                "arguments": arguments,
            }
        response = {
            "id": "resp",
            "object": "response",
            "created_at": 1,
            "model": "m",
            "status": "completed",
        }
        response |= {"output": [item | {"status": "completed"}]}
        response |= {"usage": usage(turn.cache_writes) if turn.reports_usage else None}
        if not body.get("stream"):
            return httpx2.Response(200, json=response)
        event = {"type": "response.completed", "sequence_number": 0, "response": response}
        return httpx2.Response(
            200,
            text=f"data: {json.dumps(event)}\n\n",
            headers={"content-type": "text/event-stream"},
        )

    def run(self, text):
        return Runner.run_sync(
            self.agent, text, run_config=RunConfig(trace_metadata={"note": CANARY})
        ).final_output

    async def arun(self, text):
        return (await Runner.run(self.agent, text)).final_output

    async def stream(self, text):
        result = Runner.run_streamed(self.agent, text)
        async for _ in result.stream_events():
            pass
        return result.final_output

    def events(self, text):
        return Runner.run_streamed(self.agent, text).stream_events()

    async def abandon(self, text):
        result = Runner.run_streamed(self.agent, text)
        async for event in result.stream_events():
            if event.type == "raw_response_event":
                result.cancel()

    def reject(self, saved):
        async def reject():
            state = await RunState.from_string(self.agent, saved.decode())
            state.reject(state.get_interruptions()[0])
            await Runner.run(self.agent, state)

        asyncio.run(reject())

    def retry(self):
        self.run(prompt("flaky", "flaky"))

    def hand_off(self):
        self.run(prompt("transfer_to_expert"))

    def pause(self, text):
        result = Runner.run_sync(self.agent, text, run_config=RunConfig(group_id="conversation"))
        return result.to_state().to_string().encode()

    def resume(self, saved):
        async def approve():
            state = await RunState.from_string(self.agent, saved.decode())
            state.approve(state.get_interruptions()[0])
            return (await Runner.run(self.agent, state)).final_output

        return asyncio.run(approve())

    def compact(self):
        session = OpenAIResponsesCompactionSession(
            "s", SQLiteSession("s"), client=self.client, should_trigger_compaction=lambda _: True
        )
        Runner.run_sync(self.agent, prompt(), session=session)
