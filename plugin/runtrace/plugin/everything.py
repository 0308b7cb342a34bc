"""Attaches to every supported runtime and provider client that is installed."""

import importlib
from importlib.util import find_spec
from typing import Any

from runtrace.contract.logs import logger
from runtrace.plugin.core import Plugin
from runtrace.recorder.host_safety import reraise_if_hosts

_ADAPTERS = {
    "langgraph": "runtrace.plugin.langgraph",
    "agents": "runtrace.plugin.openai_agents",
    "pydantic_ai": "runtrace.plugin.pydantic_ai",
    "openai": "runtrace.plugin.openai",
    "anthropic": "runtrace.plugin.anthropic",
}
"""By the module that shows a runtime or client to be installed."""
_EMIT_SPANS = ("strands", "google.adk", "agent_framework")
_UNSUPPORTED = ("crewai", "llama_index", "claude_agent_sdk", "litellm", "google.genai", "mistralai")


def attach(**plugin_options: Any) -> Plugin:
    """Make a `Plugin` with these options, attach it to all that is installed, and return it.

    Call it after your own OpenTelemetry set-up, if you have one. What is installed but cannot be
    covered is logged. A second call takes over from the first.
    """
    plugin = Plugin(**plugin_options)
    if not plugin.recorder.enabled:
        return plugin
    for module, adapter in _ADAPTERS.items():
        if _is_installed(module):
            try:
                importlib.import_module(adapter).attach(plugin)
            except Exception as error:  # A broken library must not keep the host from starting.
                reraise_if_hosts(error)
                logger.warning("runtrace: %s is installed but not covered: %s", module, error)
    emitters = list(filter(_is_installed, _EMIT_SPANS))
    if emitters and not _attach_to_provider(plugin):
        logger.warning(
            "runtrace: %s is installed but not covered: there is no global tracer provider; set "
            "one first, or call runtrace.plugin.opentelemetry.attach(plugin), which does",
            ", ".join(emitters),
        )
    if others := list(filter(_is_installed, _UNSUPPORTED)):
        logger.warning("runtrace: %s is installed but has no adapter", ", ".join(others))
    return plugin


def _attach_to_provider(plugin: Plugin) -> bool:
    if not _is_installed("opentelemetry.sdk"):
        return False
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    from runtrace.plugin import opentelemetry

    provider = trace.get_tracer_provider()
    return isinstance(provider, TracerProvider) and bool(opentelemetry.attach(plugin, provider))


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):  # Its parent package is missing.
        return False


class Instrumentor:
    """The entry point for `opentelemetry-instrument`. The plugin reads its own variables."""

    plugin: Plugin | None = None

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ()

    def instrument(self, **options: object) -> None:
        Instrumentor.plugin = Instrumentor.plugin or attach()
