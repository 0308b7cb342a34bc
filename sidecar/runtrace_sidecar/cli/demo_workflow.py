"""A scripted support workflow. Sleeps stand in for the models and tools; the tracing is real."""

import asyncio
from contextlib import suppress

from runtrace.plugin import Plugin, Run

_DOLLARS_PER_INPUT_TOKEN, _DOLLARS_PER_OUTPUT_TOKEN = 1.25e-6, 10e-6


class CarrierUnavailable(Exception):
    pass


async def handle_refund(plugin: Plugin) -> Run:
    with (
        plugin.session("ticket-4711", user="customer-17", tags={"channel": "email"}),
        plugin.run("refunds", kind="workflow") as flow,
    ):
        with flow.step("triage"), plugin.run("triager") as agent:
            await _think(agent, 400, 30)
        with flow.step("research"):
            await asyncio.gather(
                _look_up_order(plugin),
                _read_policy(plugin),
                _track_parcel(plugin),
                return_exceptions=True,
            )
        with flow.step("resolve"), plugin.run("refunder") as agent:
            await _think(agent, 2100, 90)
            await _use(agent, "issue_refund")
            await _think(agent, 2300, 160)
    return flow


async def _look_up_order(plugin: Plugin) -> None:
    with plugin.run("order-researcher") as agent:
        await _think(agent, 1200, 80)
        with suppress(TimeoutError):
            await _use(agent, "lookup_order", attempt=1, error=TimeoutError())
        await _use(agent, "lookup_order", attempt=2)
        await _think(agent, 1500, 120)


async def _read_policy(plugin: Plugin) -> None:
    with plugin.run("policy-researcher") as agent:
        await _think(agent, 900, 40)
        await _use(agent, "search_policies")
        agent.compacted(tokens_before=9000, tokens_after=2500, removed_messages=14)
        await _think(agent, 2500, 200)


async def _track_parcel(plugin: Plugin) -> None:
    with plugin.run("parcel-tracker") as agent:
        await _think(agent, 600, 25)
        await _use(agent, "track_parcel", error=CarrierUnavailable())


async def _think(agent: Run, input_tokens: int, output_tokens: int) -> None:
    with agent.model("gpt-5", provider="openai") as call:
        await asyncio.sleep(0.015 + output_tokens / 5000)
        call.usage(input_tokens=input_tokens, output_tokens=output_tokens)
        call.cost(
            input_tokens * _DOLLARS_PER_INPUT_TOKEN + output_tokens * _DOLLARS_PER_OUTPUT_TOKEN
        )


async def _use(agent: Run, tool: str, attempt: int = 1, error: Exception | None = None) -> None:
    with agent.tool(tool, call_id=f"call_{tool}", attempt=attempt):
        await asyncio.sleep(0.02)
        if error:
            raise error
