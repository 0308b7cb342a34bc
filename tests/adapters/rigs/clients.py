"""Each runtime's real model class for each protocol, pointed at the mock model server.

Every one asks for a temperature of 0.5 and at most 64 tokens, and makes no retries of its own.
"""

import functools
import ssl

SETTINGS = {"temperature": 0.5, "max_tokens": 64}
CLIENTS = [
    "langgraph+chat",
    "langgraph+responses",
    "langgraph+anthropic",
    "openai_agents+chat",
    "openai_agents+responses",
    "pydantic_ai+chat",
    "pydantic_ai+responses",
    "pydantic_ai+anthropic",
    "strands+chat",
]


@functools.cache
def no_certificates():
    """Loading them for each client would take longer than its test."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client(protocol, url, asynchronous=True):
    import anthropic
    import openai

    library, name = (anthropic, "Anthropic") if protocol == "anthropic" else (openai, "OpenAI")
    prefix = "Async" if asynchronous else ""
    http = getattr(library, f"Default{prefix}HttpxClient")(verify=no_certificates())
    url += "" if protocol == "anthropic" else "/v1"
    kind = getattr(library, prefix + name)
    return kind(base_url=url, api_key="none", max_retries=0, http_client=http)


def langgraph(protocol, url, name, **more):
    options = {"model": name, "api_key": "none", "max_retries": 0} | SETTINGS | more
    if protocol == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(base_url=url, **options)
    from langchain_openai import ChatOpenAI

    options |= {"stream_usage": True, "use_responses_api": protocol == "responses"}
    return ChatOpenAI(base_url=f"{url}/v1", **options)


def openai_agents(protocol, url, name):
    import agents

    kind = agents.OpenAIChatCompletionsModel if protocol == "chat" else agents.OpenAIResponsesModel
    return kind(name, client(protocol, url))


def pydantic_ai(protocol, url, name):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if protocol == "anthropic":
        provider = AnthropicProvider(anthropic_client=client(protocol, url))
        return AnthropicModel(name, provider=provider, settings=SETTINGS)
    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    provider = OpenAIProvider(openai_client=client(protocol, url))
    return kind(name, provider=provider, settings=SETTINGS)


def strands(protocol, url, name):
    from strands.models.openai import OpenAIModel

    return OpenAIModel(client=client(protocol, url), model_id=name, params=SETTINGS)
