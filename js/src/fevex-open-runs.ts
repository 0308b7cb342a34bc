/**
 * Shows Fevex's open runs, from its events.
 *
 * - They go as notices. A Fevex run may go on in another process, and only its trace counts.
 * - Only names and ids are read. Events are not subject to Fevex's content policy.
 */

import type { OpenRunSource } from './exporter.js';
import { type FevexEvent, MAX_RUNS, ownPayload, type Payload, runChange } from './fevex-events.js';
import { randomId, startBackgroundTimer, type Timer } from './host.js';
import type { PluginCore } from './plugin.js';
import { shortened } from './policy.js';
import { PROGRESS_INTERVAL_MS, Progress } from './progress.js';

const MAX_OPEN_SPANS = 100;
const LOOKUP_MS = 500;

/** What is read of Fevex's record of a run. Its events name neither the agent nor the session. */
export interface RunRecord {
  agentName?: unknown;
  workflowName?: unknown;
  teamName?: unknown;
  sessionId?: unknown;
  parentRunId?: unknown;
  rootRunId?: unknown;
  createdAt?: unknown;
  modelMetadata?: { model?: unknown; provider?: unknown };
}

/** The plugin that saw a run's events. */
export interface Observer {
  core: PluginCore;
  /** Never rejects. */
  findRecord(runId: string): Promise<RunRecord | undefined>;
}

interface Identity {
  kind: string;
  agentName: string;
  startedAt: string;
  sessionId?: string;
  parentRunId?: string;
  rootRunId?: string;
  model?: { model?: string; provider?: string };
}

interface OpenSpan {
  id: string;
  kind: SpanKind;
  name: string | undefined;
  startedAt: string;
  childRunId: string | undefined;
}

interface OpenRun {
  runId: string;
  identity: Identity;
  observer: Observer;
  progress: Progress;
  /** By kind and by what the span's events call it. */
  spans: Map<string, OpenSpan>;
  isPaused: boolean;
  isShown: boolean;
}

type SpanKind = 'model' | 'tool' | 'step';

const SPAN_STARTS = new Map<string, SpanKind>([
  ['model.started', 'model'],
  ['tool.started', 'tool'],
  ['workflow.step.started', 'step'],
  ['workflow.wait.started', 'step'],
  ['workflow.compensation.started', 'step'],
  ['team.agent.assigned', 'step'],
  ['team.merge.started', 'step'],
]);
const SPAN_ENDS = new Map<string, SpanKind>([
  ['model.completed', 'model'],
  ['tool.completed', 'tool'],
  ['tool.failed', 'tool'],
  ['tool.retrying', 'tool'],
  ['tool.execution_unknown', 'tool'],
  ['workflow.step.completed', 'step'],
  ['workflow.step.failed', 'step'],
  ['workflow.wait.completed', 'step'],
  ['workflow.compensation.completed', 'step'],
  ['workflow.compensation.failed', 'step'],
  ['team.task.completed', 'step'],
  ['team.task.failed', 'step'],
  ['team.merge.completed', 'step'],
  ['team.merge.failed', 'step'],
]);

export class OpenRuns implements OpenRunSource {
  readonly #runs = new Map<string, OpenRun>();
  /** For runs that were shown and have ended, but whose trace has not come. */
  readonly #withdrawals = new Map<string, Timer>();
  #pausedRuns = 0;
  #lastNoticeNumber = 0;

  counts() {
    return { openRuns: this.#runs.size, pausedRuns: this.#pausedRuns };
  }

  observe(event: FevexEvent, observer: Observer): void {
    const payload = ownPayload(event);
    if (!payload) return;
    const change = runChange(event.type);
    const known = this.#runs.get(event.runId);
    if (change === 'ended') {
      if (known) this.#end(known);
    } else if (change) {
      const run = known ?? this.#start(event, observer);
      this.#setPaused(run, change === 'paused');
      run.progress.noteChange();
    } else if (known) {
      this.#observeSpan(known, event, payload);
    }
  }

  /** The run's trace is on its way, and will take the place of any notice. */
  forget(runId: string): void {
    const run = this.#runs.get(runId);
    if (run) this.#remove(run);
    clearTimeout(this.#withdrawals.get(runId));
    this.#withdrawals.delete(runId);
  }

  #start({ type, runId, timestamp }: FevexEvent, observer: Observer): OpenRun {
    const kind = type.startsWith('run.') ? 'agent' : type.slice(0, type.indexOf('.'));
    const run: OpenRun = {
      runId,
      identity: { kind, agentName: 'unknown', startedAt: asTime(timestamp) ?? now() },
      observer,
      progress: new Progress(() => observer.core.guard(() => this.#show(run))),
      spans: new Map(),
      isPaused: false,
      isShown: false,
    };
    this.#runs.set(runId, run);
    if (this.#runs.size > MAX_RUNS) this.#end(this.#runs.values().next().value as OpenRun);
    return run;
  }

  #observeSpan(run: OpenRun, { type, id, timestamp }: FevexEvent, payload: Payload): void {
    const started = SPAN_STARTS.get(type);
    const kind = started ?? SPAN_ENDS.get(type);
    if (!kind) return;
    const stepId = asText(payload.stepId ?? payload.delegationId);
    const key = `${kind} ${kind === 'step' ? stepId : asText(payload.toolCallId)}`;
    run.progress.noteChange();
    if (!started) {
      run.spans.delete(key);
      return;
    }
    const childRunId = asText(payload.childRunId);
    const child = childRunId && this.#runs.get(childRunId);
    if (child) {
      child.identity.agentName = asText(payload.agentName) ?? child.identity.agentName;
      child.identity.parentRunId = run.runId;
    }
    if (run.spans.size >= MAX_OPEN_SPANS) return;
    const name = kind === 'step' ? stepId : asText(payload.toolName);
    run.spans.set(key, { id: asText(id) ?? key, kind, name, startedAt: timestamp, childRunId });
  }

  #setPaused(run: OpenRun, isPaused: boolean): void {
    if (run.isPaused !== isPaused) this.#pausedRuns += isPaused ? 1 : -1;
    run.isPaused = isPaused;
  }

  #remove(run: OpenRun): void {
    this.#setPaused(run, false);
    run.progress.stop();
    this.#runs.delete(run.runId);
  }

  /**
   * A trace may never come: Fevex's queue drops some, and older releases make none for workflows.
   * The sidecar lets go of a notice only when its instance is silent, so the last one names an
   * instance that never reports.
   */
  #end(run: OpenRun): void {
    this.#remove(run);
    if (!run.isShown) return;
    run.spans.clear();
    const timer = startBackgroundTimer(PROGRESS_INTERVAL_MS, () => {
      this.#withdrawals.delete(run.runId);
      if (!this.#runs.has(run.runId)) this.#sendNotice(run, randomId());
    });
    this.#withdrawals.set(run.runId, timer);
  }

  /** The first time, it waits a little for the run's record. */
  #show(run: OpenRun): void {
    const send = () => {
      if (this.#runs.get(run.runId) !== run) return;
      run.isShown = true;
      this.#sendNotice(run, run.observer.core.exporter.ledger.instance);
    };
    if (run.isShown) {
      send();
      return;
    }
    const timer = startBackgroundTimer(LOOKUP_MS, send);
    void run.observer.findRecord(run.runId).then((record) => {
      clearTimeout(timer);
      if (record) run.observer.core.guard(() => identify(run.identity, record));
      if (!run.isShown) send();
      else if (record && this.#runs.get(run.runId) === run) run.progress.noteChange();
    });
  }

  #sendNotice({ runId, identity, spans, isPaused, observer }: OpenRun, instance: string): void {
    const asRunning = ({ childRunId, ...span }: OpenSpan) => {
      const startedAt = asTime(span.startedAt) ?? identity.startedAt;
      return {
        ...span,
        startedAt,
        endedAt: startedAt,
        status: 'running',
        attributes: { childRunId },
      };
    };
    const notice = {
      runId,
      ...identity,
      endedAt: identity.startedAt,
      status: isPaused ? 'paused' : 'running',
      spans: [...spans.values()].map(asRunning),
      part: { number: ++this.#lastNoticeNumber, instance, notice: true },
    };
    observer.core.put(notice);
  }
}

function identify(identity: Identity, record: RunRecord): void {
  const { agentName, workflowName, teamName, modelMetadata } = record;
  identity.agentName = asText(agentName ?? workflowName ?? teamName) ?? identity.agentName;
  identity.startedAt = asTime(record.createdAt) ?? identity.startedAt;
  identity.sessionId = asText(record.sessionId);
  identity.parentRunId = asText(record.parentRunId) ?? identity.parentRunId;
  identity.rootRunId = asText(record.rootRunId);
  identity.model = {
    model: asText(modelMetadata?.model),
    provider: asText(modelMetadata?.provider),
  };
}

// The sidecar would count a notice that it cannot read as a failed run.
const asText = (value: unknown) => (typeof value === 'string' && shortened(value)) || undefined;
const asTime = (value: unknown) =>
  typeof value === 'string' && Date.parse(value) > 0 ? new Date(value).toISOString() : undefined;
const now = () => new Date().toISOString();
