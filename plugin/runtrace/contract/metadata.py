"""The attributes that count as metadata, by where they stand, each with its OTLP name."""

from typing import Literal, NamedTuple

from runtrace.contract.content import HANDOFF

COMPACTION = "context.compacted"
RUN_CHILD_ID = "runtrace.run.child_id"

Form = Literal["label", "id", "code", "count", "number", "flag", "paths", "codes", "implied"]
"""A "label" is text that repeats, and "id" text that does not. A "code" is a label that is like a
code, and "codes" a list of them. "implied" is known, but already said by the span's name."""


class Key(NamedTuple):
    exported_as: str
    form: Form
    """A value of another form is withheld."""


Metadata = dict[str, Key]

_STEP_NUMBER: Metadata = {"step": Key("runtrace.step.number", "count")}
_STEP_ID: Metadata = {"stepId": Key("runtrace.step.id", "label")}
_CALL_ID: Metadata = {"toolCallId": Key("gen_ai.tool.call.id", "id")}
_TOOL: Metadata = _CALL_ID | {"toolName": Key("gen_ai.tool.name", "label")}
_ATTEMPT: Metadata = {"attempt": Key("runtrace.tool.attempt", "count")}
_RISK: Metadata = {
    "risk": Key("runtrace.tool.risk", "label"),
    "declaredRisk": Key("runtrace.tool.declared_risk", "label"),
}
_REGISTRY_NAME: Metadata = {"modelRegistryName": Key("runtrace.model.registry_name", "label")}
_ISSUE_PATHS: Metadata = {"issuePaths": Key("runtrace.request.issue_paths", "paths")}
_HANDOFF: Metadata = {
    "from": Key("runtrace.handoff.from", "label"),
    "to": Key("runtrace.handoff.to", "label"),
}
_APPROVAL: Metadata = _TOOL | {
    "approvalId": Key("runtrace.approval.id", "id"),
    "decision": Key("runtrace.approval.decision", "label"),
}

ANY_SPAN: Metadata = {"childRunId": Key(RUN_CHILD_ID, "id")}

_PAUSE: Metadata = _CALL_ID | _STEP_ID | ANY_SPAN | {"reason": Key("runtrace.pause.reason", "code")}

RUN: Metadata = {
    **_REGISTRY_NAME,
    **_ISSUE_PATHS,
    "pauseKey": Key("runtrace.pause.key", "id"),
    "eventCount": Key("runtrace.run.event_count", "count"),
    "stepCount": Key("runtrace.run.step_count", "count"),
    "modelCallCount": Key("runtrace.run.model_call_count", "count"),
    "toolCallCount": Key("runtrace.run.tool_call_count", "count"),
    "memoryOperationCount": Key("runtrace.run.memory_operation_count", "count"),
    "toolKey": Key("runtrace.request.tool_key", "label"),
    "requestId": Key("runtrace.request.id", "id"),
    "hasPreviousProps": Key("runtrace.request.has_previous_props", "flag"),
}

SPANS: dict[str, Metadata] = {
    "model": {
        **_STEP_NUMBER,
        **_REGISTRY_NAME,
        "stream": Key("gen_ai.request.stream", "flag"),
        "timeToFirstChunk": Key("gen_ai.response.time_to_first_chunk", "number"),
        "purpose": Key("runtrace.model.purpose", "label"),
        "operation": Key("", "implied"),
        "responseModel": Key("gen_ai.response.model", "label"),
        "responseId": Key("gen_ai.response.id", "id"),
        "finishReasons": Key("gen_ai.response.finish_reasons", "codes"),
        "maxTokens": Key("gen_ai.request.max_tokens", "count"),
        "temperature": Key("gen_ai.request.temperature", "number"),
        "topP": Key("gen_ai.request.top_p", "number"),
        "topK": Key("gen_ai.request.top_k", "number"),
        "seed": Key("gen_ai.request.seed", "count"),
        "frequencyPenalty": Key("gen_ai.request.frequency_penalty", "number"),
        "presencePenalty": Key("gen_ai.request.presence_penalty", "number"),
        "reasoningEffort": Key("gen_ai.request.reasoning.level", "label"),
    },
    "tool": {
        **_STEP_NUMBER,
        **_CALL_ID,
        **_ATTEMPT,
        **_RISK,
        "toolName": Key("", "implied"),
        "toolType": Key("gen_ai.tool.type", "label"),
    },
    "memory": {
        "operation": Key("runtrace.memory.operation", "label"),
        "recordCount": Key("gen_ai.memory.record.count", "count"),
        "recordId": Key("gen_ai.memory.record.id", "id"),
    },
    "step": {
        **_STEP_ID,
        "stepKind": Key("runtrace.step.kind", "label"),
        "agentName": Key("runtrace.step.agent_name", "label"),
        "action": Key("runtrace.step.action", "label"),
        "width": Key("runtrace.step.width", "count"),
        "waitKind": Key("runtrace.wait.kind", "label"),
        "resumeAt": Key("runtrace.wait.resume_at", "id"),
        "eventName": Key("runtrace.wait.event_name", "label"),
    },
    "stage": _ISSUE_PATHS,
}

ANNOTATIONS: dict[str, Metadata] = {
    "run.paused": _PAUSE,
    "workflow.run.paused": _PAUSE,
    "team.run.paused": _PAUSE,
    "approval.requested": _APPROVAL,
    "approval.resolved": _APPROVAL,
    "tool.retrying": _TOOL | _ATTEMPT | {"delayMs": Key("runtrace.retry.delay_ms", "number")},
    "tool.execution_unknown": _TOOL,
    "policy.evaluated": {
        **_TOOL,
        **_RISK,
        "policyName": Key("runtrace.policy.name", "label"),
        "action": Key("runtrace.policy.action", "label"),
        "decision": Key("runtrace.policy.decision", "label"),
    },
    COMPACTION: {
        "estimatedTokens": Key("runtrace.compaction.tokens_before", "count"),
        "compactedTokens": Key("runtrace.compaction.tokens_after", "count"),
        "removedMessages": Key("runtrace.compaction.removed_messages", "count"),
        "targetTokens": Key("runtrace.compaction.target_tokens", "count"),
        # These mark a copy that a coordinator relays for its child.
        "workflowStepId": Key("runtrace.step.id", "label"),
        "teamDelegationId": Key("runtrace.delegation.id", "label"),
        "contextWindow": Key("runtrace.compaction.context_window", "count"),
    },
    HANDOFF: _HANDOFF | {"delegationId": Key("runtrace.step.id", "label")},
    "agent.handoff": _HANDOFF,
    "workflow.compensation.started": _STEP_ID,
    "workflow.compensation.completed": _STEP_ID,
    "workflow.compensation.failed": _STEP_ID,
}
