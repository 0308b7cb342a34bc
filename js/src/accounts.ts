/**
 * Counts what became of each run: for its plugin's `stats()`, and for the sidecar.
 *
 * - A loss is counted once, in the account of its plugin and in the ledger.
 * - The ledger's counts only rise. `version` rises with each change, and the sidecar's
 *   acknowledgement follows it.
 */

import type { Amount } from './encoder.js';
import { randomId, warn } from './host.js';
import type { Failure, Stats } from './types.js';

export interface LossKind {
  outcome: 'failed' | 'dropped';
  stage: 'plugin' | 'spool' | 'runtime';
  reason: string;
}

export interface Loss extends LossKind {
  count: number;
  spans: number;
}

export const QUEUE_FULL: LossKind = { outcome: 'dropped', stage: 'plugin', reason: 'queue_full' };
export const SHUTDOWN: LossKind = { outcome: 'dropped', stage: 'plugin', reason: 'shutdown' };
export const INVALID: LossKind = { outcome: 'failed', stage: 'plugin', reason: 'invalid' };
export const TOO_LARGE: LossKind = { outcome: 'failed', stage: 'plugin', reason: 'too_large' };
export const ONE_RUN: Amount = { runs: 1, spans: 1 };

export interface Compactions {
  count: number;
  savedTokens: number;
  removedMessages: number;
}

/** See `Report` in the .proto. */
export interface Report {
  instance: string;
  losses?: Loss[];
  errors?: number;
  compactions?: Compactions;
  uptimeSeconds?: number;
  closing?: boolean;
  ephemeral?: boolean;
  queued?: number;
  openRuns?: number;
  pausedRuns?: number;
  spoolFailing?: boolean;
}

/** One plugin's share of an exporter. A record is a run, or a part of one. */
export class Account {
  exported = 0;
  errors = 0;
  heldRecords = 0;
  heldRuns = 0;
  activeRuns = 0;
  lostRecords = 0;
  readonly #lostRuns = { failed: 0, dropped: 0 };
  readonly #failures: Failure[] = [];

  constructor(private readonly retainedFailures: number) {}

  lose(failure: Failure, { runs }: Amount): void {
    this.lostRecords++;
    this.#lostRuns[failure.outcome] += runs;
    if (runs && this.#failures.push(failure) > this.retainedFailures) this.#failures.shift();
    const what = runs ? 'a run was' : 'some spans of a run were';
    warn(failure.reason, `${what} ${failure.outcome}: ${failure.message}`);
  }

  stats(): Stats {
    return {
      exported: this.exported,
      ...this.#lostRuns,
      queued: this.heldRuns - this.activeRuns,
      active: this.activeRuns,
      failures: [...this.#failures],
      errors: this.errors,
    };
  }
}

/** What the sidecar is told of this instance. */
export class Ledger {
  readonly instance = randomId();
  version = 0;
  /** The version that the latest loss made. */
  lossVersion = 0;
  acknowledgedVersion = 0;
  #errors = 0;
  readonly #losses = new Map<LossKind, Loss>();
  readonly #compactions: Compactions = { count: 0, savedTokens: 0, removedMessages: 0 };

  get hasUnreportedCounts(): boolean {
    return this.acknowledgedVersion < this.version;
  }

  get hasUnreportedLosses(): boolean {
    return this.acknowledgedVersion < this.lossVersion;
  }

  countLoss(kind: LossKind, { runs, spans }: Amount): void {
    if (!runs && !spans) return;
    const earlier = this.#losses.get(kind) ?? { count: 0, spans: 0 };
    this.#losses.set(kind, { ...kind, count: earlier.count + runs, spans: earlier.spans + spans });
    this.lossVersion = ++this.version;
  }

  countCompactions({ count, savedTokens, removedMessages }: Compactions): void {
    if (!count && !savedTokens && !removedMessages) return;
    this.#compactions.count += count;
    this.#compactions.savedTokens += savedTokens;
    this.#compactions.removedMessages += removedMessages;
    this.version++;
  }

  /** Only its class is logged: its message might hold content. */
  countFault(error: unknown): void {
    this.#errors++;
    this.version++;
    const name = error instanceof Error ? error.name : 'unknown';
    warn('fault', `kept an error from the host: ${name}`);
  }

  report(): Report {
    return {
      instance: this.instance,
      losses: [...this.#losses.values()],
      errors: this.#errors,
      compactions: { ...this.#compactions },
    };
  }

  describeLosses(): string {
    const describe = ({ count, spans, outcome, reason }: Loss) =>
      `${count || `${spans} span(s)`} ${outcome} (${reason})`;
    return [...this.#losses.values()].map(describe).join(', ');
  }
}
