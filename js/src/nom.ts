/** Turns each of nom's requests into a run, with a span per stage. No payload is ever read. */

import type { OpenRunSource } from './exporter.js';
import { inBrowser, randomId, startBackgroundTimer, type Timer } from './host.js';
import { PluginCore } from './plugin.js';
import { maskPaths } from './policy.js';
import { Progress } from './progress.js';
import type { Delivery, Options } from './types.js';

export interface NomEvent {
  readonly type: string;
  readonly componentId: string;
  readonly toolKey: string;
  readonly requestId: string;
  readonly timestamp: number;
  readonly hasPreviousProps?: boolean;
  readonly supersededRequestId?: string;
  readonly code?: string;
  readonly issuePaths?: readonly (readonly unknown[])[];
}

export interface NomController {
  subscribeEvents(listener: (event: NomEvent) => void): () => void;
}

export interface NomOptions extends Options {
  /** When a request that has not ended is closed as `abandoned`. Default: 600,000. */
  abandonAfterMs?: number;
}

export interface NomAttachment extends Delivery {
  /** `shutdown` with nothing to await, as an effect's clean-up needs. */
  detach(): void;
}

interface Outcome {
  status: string;
  code?: string;
}

interface Request {
  runId: string;
  componentId: string;
  attributes: { requestId: string } & Record<string, unknown>;
  links: { relation: string; runId: string }[];
  startedAt: number;
  /** When the last stage finished. */
  reachedAt: number;
  nextStage?: string;
  finishedStages: number;
  /** Those that have finished, and that no part has carried. */
  unsentStages: object[];
  /** How many parts or notices the queue has taken. */
  partsSent: number;
  isAborted: boolean;
  cancelTimer: Timer;
  progress: Progress;
}

const EXTERNAL = 'execute externally';
/** What a request is in while no event has told which stage comes next. */
const WAIT = 'wait';
const STAGES_BY_EVENT = new Map<string, { finished: string; next?: string }>([
  ['input-validated', { finished: 'validate input', next: 'authorize' }],
  ['authorized', { finished: 'authorize', next: 'execute' }],
  ['executed', { finished: 'execute', next: 'validate output' }],
  ['output-validated', { finished: 'validate output', next: 'map' }],
  ['mapped', { finished: 'map' }],
]);
const FAILING_STAGES = new Map([
  ['invalid-input', 'validate input'],
  ['authorization-denied', 'authorize'],
  ['invalid-output', 'validate output'],
  ['mapping-failed', 'map'],
]);
/** An abort is a supersession only if the component's next event says so. */
const SUCCESSOR_MS = 50;

const iso = (ms: number) => new Date(ms).toISOString();

/** The stage that began when the last one finished. */
function currentStage(request: Request, name: string, endedAt: number, outcome: Outcome) {
  const times = { startedAt: iso(request.reachedAt), endedAt: iso(endedAt) };
  return { id: `${request.finishedStages}`, kind: 'stage', name, ...times, ...outcome };
}

function finishStage(request: Request, name: string, at: number, outcome: Outcome): void {
  request.unsentStages.push(currentStage(request, name, at, outcome));
  request.finishedStages++;
  request.reachedAt = at;
}

function asRun(request: Request, endedAt: number, outcome: Outcome) {
  const { runId, componentId, attributes, links } = request;
  const times = { startedAt: iso(request.startedAt), endedAt: iso(endedAt) };
  return {
    runId,
    kind: 'request',
    agentName: componentId,
    ...times,
    ...outcome,
    attributes,
    links,
  };
}

export function attachNom(controller: NomController, options: NomOptions = {}): NomAttachment {
  const core = new PluginCore(options);
  const { instance } = core.exporter.ledger;
  /** By component, which has one request at a time. `requestId` is not unique. */
  const requests = new Map<string, Request>();
  const openRuns: OpenRunSource = {
    counts: () => ({ openRuns: requests.size, pausedRuns: 0 }),
    release: (isEnding) => core.guard(() => release(isEnding)),
  };

  /**
   * A browser slows a hidden page's timers, and the sidecar would take that silence for a lost
   * host. So a page sends notices, and its runs come whole.
   */
  function showProgress(request: Request): void {
    const running = { status: 'running' };
    const stage = currentStage(request, request.nextStage ?? WAIT, request.reachedAt, running);
    const spans = inBrowser ? [stage] : [...request.unsentStages.splice(0), stage];
    const part = { number: request.partsSent + 1, instance, notice: inBrowser };
    if (core.put({ ...asRun(request, request.startedAt, running), spans, part }))
      request.partsSent++;
  }

  function finish(request: Request, at: number, outcome: Outcome): void {
    clearTimeout(request.cancelTimer);
    request.progress.stop();
    requests.delete(request.componentId);
    if (!requests.size) core.exporter.openRunSources.delete(openRuns);
    const isShown = request.partsSent > 0;
    const part = isShown && !inBrowser ? { number: request.partsSent + 1, instance } : undefined;
    const run = { ...asRun(request, at, outcome), spans: request.unsentStages, part };
    core.put(run, { pastLimit: isShown });
  }

  function cancel(request: Request, code = request.isAborted ? 'aborted' : 'abandoned'): void {
    if (!request.isAborted) {
      finishStage(request, request.nextStage ?? WAIT, Date.now(), { status: 'cancelled' });
    }
    finish(request, request.reachedAt, { status: 'cancelled', code });
  }

  const cancelIn = (ms: number, componentId: string) =>
    startBackgroundTimer(ms, () => core.guard(() => cancel(requests.get(componentId) as Request)));

  function release(isEnding: boolean): void {
    for (const request of requests.values()) if (isEnding || request.isAborted) cancel(request);
  }

  function start(event: NomEvent, previous: Request | undefined): void {
    const { componentId, toolKey, requestId, hasPreviousProps, timestamp } = event;
    const runId = randomId();
    const links = [];
    if (previous && previous.attributes.requestId === event.supersededRequestId) {
      previous.links.push({ relation: 'superseded_by', runId });
      links.push({ relation: 'supersedes', runId: previous.runId });
    }
    if (previous) cancel(previous, links.length ? 'superseded' : undefined);
    const request: Request = {
      runId,
      componentId,
      attributes: { toolKey, requestId, hasPreviousProps },
      links,
      startedAt: timestamp,
      reachedAt: timestamp,
      finishedStages: 0,
      unsentStages: [],
      partsSent: 0,
      isAborted: false,
      cancelTimer: cancelIn(options.abandonAfterMs ?? 600_000, componentId),
      progress: new Progress(() => core.guard(() => showProgress(request))),
    };
    requests.set(componentId, request);
    core.exporter.openRunSources.add(openRuns);
  }

  function advance(request: Request, { type, timestamp, code, issuePaths }: NomEvent): void {
    const stages = STAGES_BY_EVENT.get(type);
    if (stages) {
      // An external executor's request shows nothing until its output is validated.
      const isExternal = type === 'output-validated' && !request.finishedStages;
      const name = isExternal ? EXTERNAL : stages.finished;
      finishStage(request, name, timestamp, { status: 'completed' });
      request.nextStage = stages.next;
      request.progress.noteChange();
    } else if (type === 'request-succeeded') {
      finish(request, timestamp, { status: 'completed' });
    } else if (type === 'request-empty') {
      finish(request, timestamp, { status: 'completed', code: 'empty' });
    } else if (type === 'request-failed' && code === 'aborted') {
      finishStage(request, request.nextStage ?? WAIT, timestamp, { status: 'cancelled' });
      clearTimeout(request.cancelTimer);
      request.progress.stop();
      request.isAborted = true;
      request.cancelTimer = cancelIn(SUCCESSOR_MS, request.componentId);
    } else if (type === 'request-failed') {
      const name = FAILING_STAGES.get(code ?? '') ?? request.nextStage ?? EXTERNAL;
      finishStage(request, name, timestamp, { status: 'failed', code });
      request.attributes.issuePaths = issuePaths && maskPaths(issuePaths);
      finish(request, timestamp, { status: 'failed', code });
    }
  }

  const unsubscribe = controller.subscribeEvents((event) =>
    core.guard(() => {
      const request = requests.get(event.componentId);
      if (event.type === 'request-started') start(event, request);
      else if (request?.attributes.requestId === event.requestId && !request.isAborted) {
        advance(request, event);
      }
    }),
  );

  const delivery = core.delivery((isEnding) => {
    if (isEnding) core.guard(unsubscribe);
    release(isEnding);
  });
  return { ...delivery, detach: () => void delivery.shutdown() };
}
