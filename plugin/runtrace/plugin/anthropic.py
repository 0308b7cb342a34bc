"""Observes plain calls of the `anthropic` client."""

from runtrace.plugin.adapter import Adapter, require
from runtrace.plugin.core import Plugin

require("opentelemetry-instrumentation-genai-anthropic", "1.3", "anthropic")

from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor  # noqa: E402

from runtrace.plugin.clients import Client  # noqa: E402


def attach(plugin: Plugin) -> Adapter:
    """Trace every client in this process, until `detach()`."""
    return _Anthropic.attach(plugin)


class _Anthropic(Client):
    instrumentor = AnthropicInstrumentor
