"""Compares spans with what the mock model server served."""

from importlib.metadata import version

USAGE = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "cache_read": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
}
NOT_PASSED_ON = {"strands+chat": {"reasoning"}}
"""Counts that a runtime drops before any hook can see them."""
HAS_OLD_CLIENTS = version("anthropic").startswith("0.")
"""As in `make test-oldest`. They drop Anthropic's thinking tokens and OpenAI's cache writes."""


def model_calls(spans):
    calls = [span for span in spans if span.attributes.get("runtrace.span.kind") == "model"]
    return sorted(calls, key=lambda span: span.raw.start_time_unix_nano)


def assert_true_totals(spans, served, setup=""):
    """Call by call: the model that was asked for, whether it failed, and each count."""
    dropped = NOT_PASSED_ON.get(setup, set())
    if HAS_OLD_CLIENTS:
        dropped = dropped | {
            "reasoning" if each.path.endswith("/messages") else "cache_write" for each in served
        }
    kinds = [kind for kind in USAGE if kind not in dropped]
    seen = [
        {"model": call.attributes.get("gen_ai.request.model"), "failed": call.is_error}
        | {kind: call.attributes.get(USAGE[kind], 0) for kind in kinds}
        for call in model_calls(spans)
    ]
    truth = [
        {"model": each.asked, "failed": bool(each.error or each.plan.get("client_raises"))}
        | {kind: each.usage.get(kind, 0) for kind in kinds}
        for each in served
    ]
    assert seen == truth, f"the spans have {seen}, but the server served {truth}"
