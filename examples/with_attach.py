"""One call covers every runtime and client that is installed. Start `runtrace serve` first."""

from pydantic_ai import Agent

import runtrace

plugin = runtrace.attach(service="example")
agent = Agent("test", name="forecaster")  # Pydantic AI's test model, so that no key is needed.


@plugin.tool
def get_weather(city: str) -> str:
    return "sunny"


@plugin.run("briefing", kind="workflow")
def brief(city: str) -> str:
    return agent.run_sync(f"It is {get_weather(city)}. What should I wear?").output


print(brief("Oslo"))
