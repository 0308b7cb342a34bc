/** Remembers what Fevex's events say and its traces do not: codes, and compensation. */

import type { Annotation, Described, RunTrace } from './types.js';

export interface FevexEvent {
  readonly id?: string;
  readonly type: string;
  readonly runId: string;
  readonly timestamp: string;
  readonly payload?: unknown;
}

/** The only fields that are read. Events are not subject to Fevex's content policy. */
export interface Payload {
  errorCode?: unknown;
  reason?: unknown;
  stepId?: unknown;
  toolCallId?: unknown;
  toolName?: unknown;
  step?: unknown;
  delegationId?: unknown;
  agentName?: unknown;
  childRunId?: unknown;
  workflowStepId?: unknown;
  teamDelegationId?: unknown;
}

type RunChange = 'running' | 'paused' | 'ended';

interface Extras {
  code?: string;
  notes: Annotation[];
  toolCodes: Map<string, (string | undefined)[]>;
}

export const MAX_RUNS = 10_000;
const MAX_PER_RUN = 100;
const RUN_EVENT = /^(?:workflow\.|team\.)?run\.(\w+)$/;
const RUN_CHANGES = new Map<string | undefined, RunChange>([
  ['started', 'running'],
  ['resumed', 'running'],
  ['recovered', 'running'],
  ['paused', 'paused'],
  ['completed', 'ended'],
  ['failed', 'ended'],
  ['cancelled', 'ended'],
]);
const CODE = /^(?:[A-Z][A-Z0-9_]{0,63}|[a-z][a-z_]{0,31})$/;

const asCode = (value: unknown) =>
  typeof value === 'string' && CODE.test(value) ? value : undefined;

/** What an event of this type makes of its run, if anything. */
export const runChange = (type: string) => RUN_CHANGES.get(RUN_EVENT.exec(type)?.[1]);

/** Undefined for a child's event, which a coordinator relays under its own run id. */
export function ownPayload(event: FevexEvent): Payload | undefined {
  const payload = (event.payload ?? {}) as Payload;
  const isRelayed = payload.workflowStepId !== undefined || payload.teamDelegationId !== undefined;
  return isRelayed ? undefined : payload;
}

export class EventMemory {
  readonly #extras = new Map<string, Extras>();

  observe(event: FevexEvent): void {
    const { type, runId, timestamp } = event;
    const fields = ownPayload(event);
    if (!fields || type.startsWith('model.')) return;
    if (runChange(type) === 'ended') {
      const code = asCode(type.endsWith('.cancelled') ? fields.reason : fields.errorCode);
      if (code) this.#extrasOf(runId).code = code;
    } else if (type.startsWith('workflow.compensation.') && typeof fields.stepId === 'string') {
      const { notes } = this.#extrasOf(runId);
      const attributes = { stepId: fields.stepId };
      if (notes.length < MAX_PER_RUN) notes.push({ name: type, timestamp, attributes });
    } else if (type === 'tool.failed' || type === 'tool.retrying') {
      // Each failed attempt gives one such event, in order, whether or not it has a code.
      const { toolCodes } = this.#extrasOf(runId);
      const call = `${fields.step} ${fields.toolCallId}`;
      const codes = [...(toolCodes.get(call) ?? []), asCode(fields.errorCode)];
      if (toolCodes.size < MAX_PER_RUN && codes.length <= MAX_PER_RUN) toolCodes.set(call, codes);
    }
  }

  /** A copy of the trace with what its events added, which is then forgotten. */
  complete(trace: RunTrace): RunTrace {
    const extras = this.#extras.get(trace.runId);
    if (!extras) return trace;
    this.#extras.delete(trace.runId);
    const withCode = (span: Described): Described => {
      const { step, toolCallId, attempt } = span.attributes ?? {};
      const codes = span.status === 'failed' && extras.toolCodes.get(`${step} ${toolCallId}`);
      const code = codes ? codes[Number(attempt ?? 1) - 1] : undefined;
      return code ? { ...span, code } : span;
    };
    return {
      ...trace,
      code: trace.code ?? extras.code,
      annotations: [...(trace.annotations ?? []), ...extras.notes],
      spans: trace.spans?.map(withCode),
    };
  }

  #extrasOf(runId: string): Extras {
    const extras: Extras = this.#extras.get(runId) ?? { notes: [], toolCodes: new Map() };
    this.#extras.set(runId, extras);
    if (this.#extras.size > MAX_RUNS)
      this.#extras.delete(this.#extras.keys().next().value as string);
    return extras;
  }
}
