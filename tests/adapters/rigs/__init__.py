"""One rig per framework, each with the same methods."""

import importlib

from tests.adapters.rigs import clients

DELEGATION = [
    "invoke_agent coordinator",
    "  chat m",
    "  execute_tool ask_expert",
    "    invoke_agent expert",
    "      chat m",
    "      execute_tool lookup",
    "      chat m",
    "  chat m",
]


def new_rig(runtime, server=None, model="m"):
    """A runtime with a scripted model or, as "runtime+protocol", with a real client of `server`."""
    runtime, _, protocol = runtime.partition("+")
    real = getattr(clients, runtime)(protocol, server.url, model) if protocol else None
    return importlib.import_module(f"tests.adapters.rigs.{runtime}").Rig(real)


def total(spans, key):
    return sum(span.attributes.get(f"gen_ai.usage.{key}", 0) for span in spans)
