/** Copies into the ledger what Fevex counts itself: its queue's losses, and compactions. */

import type { Ledger, LossKind } from './accounts.js';

const DROPPED: LossKind = { outcome: 'dropped', stage: 'runtime', reason: 'queue_full' };
const NOT_EXPORTED: LossKind = { outcome: 'failed', stage: 'runtime', reason: 'export_error' };

/** Older releases have neither call. */
export interface StatsSource {
  getObservabilityStats?(): { exported: number; failed: number; dropped: number };
  getCompactionStats?(): { compactions: number; savedTokens: number; removedMessages: number };
}

const noCounts = () => ({
  finished: 0,
  dropped: 0,
  compactions: 0,
  savedTokens: 0,
  removedMessages: 0,
});
type Counts = ReturnType<typeof noCounts>;

export class RuntimeStats {
  /** How many traces Fevex has given this exporter. */
  reached = 0;
  #finished = 0;
  #neverReached = 0;
  readonly #counted = new Map<StatsSource, Counts>();

  constructor(private readonly ledger: Ledger) {}

  watch(app: StatsSource): void {
    if (!this.#counted.has(app)) this.#counted.set(app, noCounts());
  }

  /** Throws what an app throws, and then never asks that app again. */
  poll(): void {
    for (const [app, counted] of this.#counted) {
      try {
        this.#countRise(read(app), counted);
      } catch (error) {
        this.#counted.delete(app);
        throw error;
      }
    }
    // Fevex's `failed` also holds its drops and other exporters' errors, so we go by the jobs that
    // finished without reaching us. While jobs are active this errs low, and then catches up.
    const runs = Math.max(0, this.#finished - this.reached - this.#neverReached);
    this.#neverReached += runs;
    this.ledger.countLoss(NOT_EXPORTED, { runs, spans: runs });
  }

  #countRise(now: Counts, counted: Counts): void {
    const riseOf = (name: keyof Counts) => {
      const rise = Math.max(0, now[name] - counted[name]);
      counted[name] += rise;
      return rise;
    };
    const dropped = riseOf('dropped');
    this.#finished += riseOf('finished');
    this.ledger.countLoss(DROPPED, { runs: dropped, spans: dropped });
    this.ledger.countCompactions({
      count: riseOf('compactions'),
      savedTokens: riseOf('savedTokens'),
      removedMessages: riseOf('removedMessages'),
    });
  }
}

function read(app: StatsSource): Counts {
  const jobs = app.getObservabilityStats?.();
  const compaction = app.getCompactionStats?.();
  return {
    finished: asCount(jobs?.exported) + asCount(jobs?.failed) - asCount(jobs?.dropped),
    dropped: asCount(jobs?.dropped),
    compactions: asCount(compaction?.compactions),
    savedTokens: asCount(compaction?.savedTokens),
    removedMessages: asCount(compaction?.removedMessages),
  };
}

/** One odd number in a report would get the whole request refused. */
function asCount(value: unknown): number {
  return Number.isSafeInteger(value) ? Math.max(value as number, 0) : 0;
}
