/** What each plugin has of its own: its content gate and its counts. Adapters build on this. */

import { Account } from './accounts.js';
import { type ContentGate, contentGate } from './content.js';
import type { Encoded } from './encoder.js';
import { Exporter, exporterFor } from './exporter.js';
import { env } from './host.js';
import { readSettings } from './settings.js';
import type { Delivery, Options, RunTrace } from './types.js';

const FLUSH_MS = 5000;
/** The most that a flush spends on other processes' files. */
const SWEEP_MS = 500;

export interface Plugin extends Delivery {
  /** Queues a finished run in its JSON form, and appends it to the spool. It awaits nothing. */
  export(trace: RunTrace): void;
}

export class PluginCore {
  readonly exporter: Exporter;
  readonly #isEnabled = env('RUNTRACE_DISABLED')?.toLowerCase() !== 'true';
  readonly #gate: ContentGate;
  readonly #account: Account;
  #lostAtLastFlush = 0;

  /** Throws for an option that makes no sense. */
  constructor(options: Options) {
    const settings = readSettings(options);
    this.#gate = contentGate(options.content);
    this.#account = new Account(options.retainedFailures ?? 100);
    this.exporter = this.#isEnabled
      ? exporterFor(settings, this.#account)
      : new Exporter({ ...settings, hasSpool: false });
  }

  /** Runs an action without letting its errors reach the host. */
  guard(action: () => void): void {
    try {
      if (this.#isEnabled) action();
    } catch (error) {
      this.#account.errors++;
      this.exporter.ledger.countFault(error);
    }
  }

  /** Whether the run, part or notice was taken. `PutOptions` tells of `pastLimit`. */
  put(trace: RunTrace, { pastLimit = false } = {}): boolean {
    let isTaken = false;
    this.guard(() => {
      const record = this.#encode(trace);
      if (record) isTaken = this.exporter.put(record, this.#account, pastLimit);
    });
    return isTaken;
  }

  /** The public methods. `prepare` is an adapter's last chance to export or count something. */
  delivery(prepare?: (isEnding: boolean) => void): Delivery {
    const flush = (isEnding: boolean, timeoutMs = FLUSH_MS) => {
      this.guard(() => prepare?.(isEnding));
      return this.#flush(timeoutMs);
    };
    return {
      flush: (options) => flush(false, options?.timeoutMs),
      shutdown: async (options) => {
        const isDelivered = await flush(true, options?.timeoutMs);
        await this.exporter.removeUser(this.#account);
        return isDelivered;
      },
      stats: () => this.#account.stats(),
    };
  }

  #encode(trace: RunTrace): Encoded | undefined {
    let runId = '';
    try {
      runId = trace.runId;
      return this.exporter.encoder.encode(trace, this.#gate);
    } catch {
      this.exporter.refuseInvalid(runId, this.#account);
      return undefined;
    }
  }

  async #flush(timeoutMs: number): Promise<boolean> {
    const deadline = performance.now() + timeoutMs;
    const isSettled = await this.exporter.flush(timeoutMs, this.#account);
    const hasLost = this.#account.lostRecords > this.#lostAtLastFlush;
    this.#lostAtLastFlush = this.#account.lostRecords;
    const timeLeftMs = deadline - performance.now();
    if (isSettled && timeLeftMs > 0) await this.exporter.sweep(Math.min(timeLeftMs, SWEEP_MS));
    return isSettled && !hasLost;
  }
}
