"""Observes plain calls of the `openai` client."""

from collections.abc import Iterator
from contextlib import contextmanager

from runtrace.plugin.adapter import Adapter, require
from runtrace.plugin.core import Plugin

require("opentelemetry-instrumentation-genai-openai", "1.3", "openai")

from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor  # noqa: E402
from opentelemetry.instrumentation.genai.openai.response_wrappers import (  # noqa: E402
    responses_stream_context,
)

from runtrace.plugin.clients import Client  # noqa: E402


def attach(plugin: Plugin) -> Adapter:
    """Trace every client in this process, until `detach()`."""
    return _OpenAI.attach(plugin)


class _OpenAI(Client):
    instrumentor = OpenAIInstrumentor

    @contextmanager
    def calling(self) -> Iterator[None]:
        # The host's wrapper of `responses.stream` sets this, and it would silence ours too.
        token = responses_stream_context.set(None)
        try:
            with super().calling():
                yield
        finally:
            responses_stream_context.reset(token)


class _Embeddings(_OpenAI):
    only_embeddings = True


def attach_to_embeddings(plugin: Plugin) -> Adapter:
    """For a runtime that reports its other calls itself."""
    return _Embeddings.attach(plugin)
