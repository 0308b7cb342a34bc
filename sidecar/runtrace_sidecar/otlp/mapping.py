"""The mapping from our names to OpenTelemetry's. contract/ has those of attributes.

Names follow the GenAI semantic conventions. The `openinference.*` and `langfuse.*` hints cover
the operations that Phoenix and Langfuse do not recognise by themselves.
"""

from typing import NamedTuple

from runtrace.contract.limits import MAX_FIELD_CHARS

RUN_ID = "runtrace.run.id"
RUN_PARENT_ID = "runtrace.run.parent_id"
RUN_ROOT_ID = "runtrace.run.root_id"
SESSION = "gen_ai.conversation.id"
PROVIDER = "gen_ai.provider.name"
STATUS = "runtrace.status"
CODE = "runtrace.code"
ADDENDUM_TO = "runtrace.addendum.to"
SKILL_LOAD = "runtrace.tool.skill_load"
USER = "user.id"
TAG_PREFIX = "runtrace.tag."
ALLOWED_PREFIX = "runtrace.attribute."
LINK_RELATION = "runtrace.link.relation"
COST_AMOUNT = "runtrace.cost.amount"
COST_CURRENCY = "runtrace.cost.currency"

# In the order of Usage's fields. Only model calls use `gen_ai.usage.*`, so that a sum over a
# trace counts nothing twice. Phoenix and Langfuse read `cache_creation`, not `cache_write`.
CALL_USAGE = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.output_tokens",
    "runtrace.call.total_tokens",
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.reasoning.output_tokens",
)
ROLLED_UP_USAGE = (
    "runtrace.usage.input_tokens",
    "runtrace.usage.output_tokens",
    "runtrace.usage.total_tokens",
    "runtrace.usage.cache_read_tokens",
    "runtrace.usage.cache_write_tokens",
    "runtrace.usage.reasoning_tokens",
)


class Shape(NamedTuple):
    """What the spans of one kind share. Each is named by `verb` and its subject."""

    verb: str
    subject_key: str = ""
    attributes: dict[str, str] = {}
    client: bool = False


EMBEDDINGS = "embeddings"
"""A model call with this `operation` has the shape of this kind."""
MEMORY_OPERATIONS = {
    f"{verb}_memory" for verb in ("search", "create", "update", "upsert", "delete")
}
"""A memory span with one of these names has it as its operation. Any other has "memory"."""

OPERATION = "gen_ai.operation.name"
_CHAIN = {"openinference.span.kind": "CHAIN", "langfuse.observation.type": "chain"}
_WORKFLOW = Shape(
    "invoke_workflow", "gen_ai.workflow.name", {OPERATION: "invoke_workflow", **_CHAIN}
)

# By the attribute that carries the kind, then by the kind. Any other kind is a plain span.
RUN_KIND, SPAN_KIND = "runtrace.run.kind", "runtrace.span.kind"
SHAPES = {
    (RUN_KIND, "agent"): Shape("invoke_agent", "gen_ai.agent.name", {OPERATION: "invoke_agent"}),
    (RUN_KIND, "workflow"): _WORKFLOW,
    (RUN_KIND, "team"): _WORKFLOW,
    (RUN_KIND, "request"): Shape("request"),
    (SPAN_KIND, "model"): Shape("chat", "gen_ai.request.model", {OPERATION: "chat"}, client=True),
    (SPAN_KIND, "tool"): Shape("execute_tool", "gen_ai.tool.name", {OPERATION: "execute_tool"}),
    (SPAN_KIND, "step"): Shape("step", attributes=_CHAIN),
    (SPAN_KIND, EMBEDDINGS): Shape(
        EMBEDDINGS, "gen_ai.request.model", {OPERATION: EMBEDDINGS}, client=True
    ),
    (SPAN_KIND, "retrieval"): Shape(
        "retrieval", attributes={OPERATION: "retrieval", "langfuse.observation.type": "retriever"}
    ),
    (SPAN_KIND, "guardrail"): Shape(
        "",
        attributes={
            OPERATION: "guardrail",
            "openinference.span.kind": "GUARDRAIL",
            "langfuse.observation.type": "guardrail",
        },
    ),
}
PLAIN = Shape("")


def span_name(kind_key: str, kind: str, subject: str) -> str:
    verb = SHAPES.get((kind_key, kind), PLAIN).verb
    return f"{verb} {subject}" if verb and subject else subject or verb or kind or "span"


def outcome(status: str, code: str) -> dict[str, str]:
    attributes = {STATUS: status}
    if code:
        attributes[CODE] = code[:MAX_FIELD_CHARS]
    if status == "failed":
        attributes["error.type"] = code[:MAX_FIELD_CHARS] or "_OTHER"
    return attributes
