// Generated from plugin/runtrace/contract by `make js-contract`. Do not edit.

export type Table<Value> = Readonly<Record<string, Value>>;

export type Form = "label" | "id" | "code" | "count" | "number" | "flag" | "paths" | "codes" | "implied";
export type RecordName = "Model" | "Usage" | "Annotation" | "Content" | "Cost" | "SpanRecord" | "Link" | "Part" | "RunTrace";
export type Field = "string" | "number" | "boolean" | "time" | "status" | "any" | "attributes" | "tags" | { one: RecordName } | { many: RecordName };
export const MAX_RUN_BYTES = 33488896;
export const MAX_NAME_CHARS = 4096;
export const MAX_ITEMS = 128;
export const BATCH_RUNS = 500;
export const BATCH_BYTES = 1048576;
export const LEASE_SECONDS = 3;
export const STALE_SECONDS = 4;
export const MAX_AGE_SECONDS = 604800;
export const JSON_SUFFIX = ".jsonl";
export const PROTOBUF_SUFFIX = ".pb";
export const CLAIM_FILE = "sidecar";
export const CODE = /^(?:[A-Za-z0-9_][A-Za-z0-9_.:-]{0,63})$/;
export const KEYS = /(?<![\w-])(?:(?<scheme>[Bb]earer |BEARER )(?=[\w.~+/-]{0,200}[\d._-][\w.~+/-]|[\w.~+/-]{20})[\w.~+/-]{8}[\w.~+/-]*=*|(?<header>(?:[aA][uU][tT][hH][oO][rR][iI][zZ][aA][tT][iI][oO][nN])["']?: ?["']?(?:[bB][aA][sS][iI][cC]|[bB][eE][aA][rR][eE][rR]|[tT][oO][kK][eE][nN]) )[\w.~+/-]+=*|(?<name>(?:(?:[xX]-)?[aA][pP][iI][_-]?[kK][eE][yY]|[aA][cC][cC][eE][sS][sS]_[tT][oO][kK][eE][nN]|[cC][lL][iI][eE][nN][tT]_[sS][eE][cC][rR][eE][tT])["']? ?[:=] ?["']?)[\w.~+/-]{12}[\w.~+/-]*|sk-[\w-]{16}[\w-]*|[sr]k_(?:live|test)_\w{16}\w*|(?:gh[pousr]|github_pat|hf|gsk|npm)_\w{20}\w*|(?:xox[abeprs]|glpat|xai)-[\w-]{16}[\w-]*|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8}[\w-]*\.[\w-]{8}[\w-]*\.[\w-]*|-----BEGIN[A-Z ]{0,30} PRIVATE KEY-----[^-]*(?:-----END[A-Z ]{0,42}-----)?)/g;
export const SECRET_NAME = /^(?:(?:.{0,40}[_-])?(?:api[_-]?key|authorization|password|secret|(?:access|auth|refresh)_?token))$/i;
export const MASK = "[REDACTED]";
export const STATUSES = [
  "completed",
  "failed",
  "cancelled",
  "paused",
  "running"
];
export const CONTENT_KINDS = [
  "run.input",
  "run.output",
  "model.input",
  "model.output",
  "tool.input",
  "tool.output",
  "error.message",
  "expectedOutput",
  "constraints",
  "handoff.reason",
  "pause.reason"
];
export const FREE_TEXT: Table<string> = {
  "expectedOutput": "expectedOutput",
  "constraints": "constraints"
};
export const FREE_TEXT_BY_ANNOTATION: Table<Table<string>> = {
  "team.handoff.created": {
    "expectedOutput": "expectedOutput",
    "constraints": "constraints",
    "reason": "handoff.reason"
  },
  "run.paused": {
    "expectedOutput": "expectedOutput",
    "constraints": "constraints",
    "reason": "pause.reason"
  },
  "workflow.run.paused": {
    "expectedOutput": "expectedOutput",
    "constraints": "constraints",
    "reason": "pause.reason"
  },
  "team.run.paused": {
    "expectedOutput": "expectedOutput",
    "constraints": "constraints",
    "reason": "pause.reason"
  }
};
export const RUN_METADATA: Table<Form> = {
  "modelRegistryName": "label",
  "issuePaths": "paths",
  "pauseKey": "id",
  "eventCount": "count",
  "stepCount": "count",
  "modelCallCount": "count",
  "toolCallCount": "count",
  "memoryOperationCount": "count",
  "toolKey": "label",
  "requestId": "id",
  "hasPreviousProps": "flag"
};
export const ANY_SPAN_METADATA: Table<Form> = {
  "childRunId": "id"
};
export const SPAN_METADATA: Table<Table<Form>> = {
  "model": {
    "childRunId": "id",
    "step": "count",
    "modelRegistryName": "label",
    "stream": "flag",
    "timeToFirstChunk": "number",
    "purpose": "label",
    "operation": "implied",
    "responseModel": "label",
    "responseId": "id",
    "finishReasons": "codes",
    "maxTokens": "count",
    "temperature": "number",
    "topP": "number",
    "topK": "number",
    "seed": "count",
    "frequencyPenalty": "number",
    "presencePenalty": "number",
    "reasoningEffort": "label"
  },
  "tool": {
    "childRunId": "id",
    "step": "count",
    "toolCallId": "id",
    "attempt": "count",
    "risk": "label",
    "declaredRisk": "label",
    "toolName": "implied",
    "toolType": "label"
  },
  "memory": {
    "childRunId": "id",
    "operation": "label",
    "recordCount": "count",
    "recordId": "id"
  },
  "step": {
    "childRunId": "id",
    "stepId": "label",
    "stepKind": "label",
    "agentName": "label",
    "action": "label",
    "width": "count",
    "waitKind": "label",
    "resumeAt": "id",
    "eventName": "label"
  },
  "stage": {
    "childRunId": "id",
    "issuePaths": "paths"
  }
};
export const ANNOTATION_METADATA: Table<Table<Form>> = {
  "run.paused": {
    "toolCallId": "id",
    "stepId": "label",
    "childRunId": "id",
    "reason": "code"
  },
  "workflow.run.paused": {
    "toolCallId": "id",
    "stepId": "label",
    "childRunId": "id",
    "reason": "code"
  },
  "team.run.paused": {
    "toolCallId": "id",
    "stepId": "label",
    "childRunId": "id",
    "reason": "code"
  },
  "approval.requested": {
    "toolCallId": "id",
    "toolName": "label",
    "approvalId": "id",
    "decision": "label"
  },
  "approval.resolved": {
    "toolCallId": "id",
    "toolName": "label",
    "approvalId": "id",
    "decision": "label"
  },
  "tool.retrying": {
    "toolCallId": "id",
    "toolName": "label",
    "attempt": "count",
    "delayMs": "number"
  },
  "tool.execution_unknown": {
    "toolCallId": "id",
    "toolName": "label"
  },
  "policy.evaluated": {
    "toolCallId": "id",
    "toolName": "label",
    "risk": "label",
    "declaredRisk": "label",
    "policyName": "label",
    "action": "label",
    "decision": "label"
  },
  "context.compacted": {
    "estimatedTokens": "count",
    "compactedTokens": "count",
    "removedMessages": "count",
    "targetTokens": "count",
    "workflowStepId": "label",
    "teamDelegationId": "label",
    "contextWindow": "count"
  },
  "team.handoff.created": {
    "from": "label",
    "to": "label",
    "delegationId": "label"
  },
  "agent.handoff": {
    "from": "label",
    "to": "label"
  },
  "workflow.compensation.started": {
    "stepId": "label"
  },
  "workflow.compensation.completed": {
    "stepId": "label"
  },
  "workflow.compensation.failed": {
    "stepId": "label"
  }
};
export const RECORDS: Record<RecordName, Table<Field>> = {
  "Model": {
    "model": "string",
    "provider": "string"
  },
  "Usage": {
    "inputTokens": "number",
    "outputTokens": "number",
    "totalTokens": "number",
    "cacheReadTokens": "number",
    "cacheWriteTokens": "number",
    "reasoningTokens": "number"
  },
  "Annotation": {
    "name": "string",
    "timestamp": "time",
    "attributes": "attributes",
    "withheld": "number"
  },
  "Content": {
    "kind": "string",
    "value": "any"
  },
  "Cost": {
    "amount": "number",
    "currency": "string"
  },
  "SpanRecord": {
    "id": "string",
    "startedAt": "time",
    "endedAt": "time",
    "status": "status",
    "parentId": "string",
    "kind": "string",
    "name": "string",
    "code": "string",
    "model": {
      "one": "Model"
    },
    "usage": {
      "one": "Usage"
    },
    "attributes": "attributes",
    "annotations": {
      "many": "Annotation"
    },
    "content": {
      "many": "Content"
    },
    "cost": {
      "one": "Cost"
    },
    "withheld": "number",
    "addendum": "boolean",
    "keepsId": "boolean"
  },
  "Link": {
    "relation": "string",
    "traceparent": "string",
    "runId": "string",
    "rootRunId": "string"
  },
  "Part": {
    "number": "number",
    "instance": "string",
    "late": "boolean",
    "notice": "boolean",
    "earlierUsage": {
      "one": "Usage"
    },
    "earlierCosts": {
      "many": "Cost"
    }
  },
  "RunTrace": {
    "runId": "string",
    "agentName": "string",
    "startedAt": "time",
    "endedAt": "time",
    "status": "status",
    "kind": "string",
    "code": "string",
    "spans": {
      "many": "SpanRecord"
    },
    "parentRunId": "string",
    "parentSpanId": "string",
    "rootRunId": "string",
    "traceparent": "string",
    "sessionId": "string",
    "userId": "string",
    "model": {
      "one": "Model"
    },
    "usage": {
      "one": "Usage"
    },
    "attributes": "attributes",
    "annotations": {
      "many": "Annotation"
    },
    "content": {
      "many": "Content"
    },
    "cost": {
      "one": "Cost"
    },
    "links": {
      "many": "Link"
    },
    "tags": "tags",
    "modelRegistryName": "string",
    "withheld": "number",
    "part": {
      "one": "Part"
    },
    "serviceVersion": "string",
    "environment": "string"
  }
};
