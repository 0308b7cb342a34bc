/**
 * Joins the queue, the spool and the sender, and follows the host's lifecycle.
 *
 * - The plugins of a process that have equal settings share one exporter, and so its timers.
 * - It closes when each of them has shut down or been collected, or when the process ends.
 * - It takes no signal. What must outlive the host is in the spool before `put` returns.
 */

import { type Account, INVALID, Ledger, ONE_RUN } from './accounts.js';
import { Connection, type Workload } from './connection.js';
import { type Encoded, Encoder } from './encoder.js';
import {
  addLifecycleListener,
  type Lifecycle,
  lifecycleListeners,
  startBackgroundTimer,
  startTimer,
  type Timer,
} from './host.js';
import { Queue } from './queue.js';
import { Sender } from './sender.js';
import type { Settings } from './settings.js';
import { Spool } from './spool.js';

const HEARTBEAT_MS = 9500;
const GOODBYE_MS = 500;
const EXIT_PATIENCE_MS = 2000;
const EXIT_ROUNDS = 5;
const LATE_RUNS_MS = 1000;

/** An adapter's open runs. No method may throw. */
export interface OpenRunSource {
  counts(): { openRuns: number; pausedRuns: number };
  /** Export any run that is being held back; if `isEnding`, open ones too. */
  release?(isEnding: boolean): void;
}

const shared = new Map<string, Exporter>();
/** An account is held by its plugin and by its records, so it goes only when both have gone. */
const collectedAccounts = new FinalizationRegistry<Exporter>((exporter) => {
  void exporter.removeUser();
});

export function exporterFor(settings: Settings, account: Account): Exporter {
  const key = JSON.stringify(settings);
  let exporter = shared.get(key);
  if (!exporter) {
    exporter = new Exporter(settings, () => shared.delete(key));
    shared.set(key, exporter);
    exporter.start();
  }
  exporter.addUser(account);
  return exporter;
}

export class Exporter implements Lifecycle {
  readonly encoder = new Encoder();
  readonly ledger = new Ledger();
  readonly openRunSources = new Set<OpenRunSource>();
  readonly #spool: Spool | undefined;
  readonly #queue: Queue;
  readonly #connection: Connection;
  readonly #sender: Sender;
  readonly #pollers = new Set<WeakRef<() => void>>();
  #users = 0;
  #isDrained = false;
  #heartbeat: Timer | undefined;
  #giveUpTimer: Timer | undefined;

  constructor(
    settings: Settings,
    private readonly onClose?: () => void,
  ) {
    const { ledger } = this;
    const spool = settings.hasSpool ? new Spool(settings) : undefined;
    const queue = new Queue(settings.limits, spool, ledger);
    const connection = new Connection(settings, spool, ledger, this.encoder);
    const { concurrency } = settings.limits;
    const workload = () => this.#workload();
    this.#sender = new Sender({ concurrency, queue, spool, ledger, connection, workload });
    this.#spool = spool;
    this.#queue = queue;
    this.#connection = connection;
  }

  start(): void {
    addLifecycleListener(this);
    this.#scheduleHeartbeat();
    // To learn the policy before the first run ends, and to sweep.
    if (this.#spool) this.#sender.sendSoon();
  }

  addUser(account: Account): void {
    this.#users++;
    collectedAccounts.register(account, this, account);
  }

  /** Closes, unless another plugin still needs this. */
  async removeUser(account?: Account): Promise<void> {
    if (account && !collectedAccounts.unregister(account)) return;
    if (--this.#users) return;
    this.#close();
    await this.#sayGoodbye();
    lifecycleListeners.delete(this);
    this.#logUnreportedLosses();
  }

  /** Calls it at each heartbeat and at exit, for as long as something else holds it. */
  addPoller(poll: () => void): void {
    this.#pollers.add(new WeakRef(poll));
  }

  /** Whether the record was taken. */
  put(record: Encoded, account: Account, pastLimit: boolean): boolean {
    if (record.isNotice) {
      this.#queue.putNotice(record);
      this.#sender.sendSoon();
      return true;
    }
    const { contact, isSwept } = this.#connection;
    const entry = this.#queue.put(record, account, {
      isSidecarAway: contact === 'away',
      pastLimit,
    });
    const mayLinger = isSwept && entry?.file && record.isScreenedEnough && record.amount.runs;
    this.#isDrained = false;
    if (!entry) this.reportCounts();
    else if (this.#queue.isClosed) this.#giveUpFilesSoon();
    else if (mayLinger) this.#sender.sendAfterLingering();
    else this.#sender.sendSoon();
    return entry !== undefined;
  }

  refuseInvalid(runId: string, account: Account): void {
    const message = 'it is not a RunTrace that can be written as JSON';
    this.#queue.lose({ runId, amount: ONE_RUN }, account, INVALID, message);
    this.#isDrained = false;
    this.reportCounts();
  }

  /** Call it after changing the ledger. */
  reportCounts(): void {
    if (!this.ledger.hasUnreportedCounts) return;
    this.#connection.saveLosses();
    if (this.#queue.isClosed) this.#giveUpFilesSoon();
    else this.#sender.sendSoon();
  }

  /** Waits only for what came before the call. Resolves to whether those records are settled. */
  async flush(timeoutMs: number, account?: Account): Promise<boolean> {
    const queue = this.#queue;
    const { lastNumber } = queue;
    const { version } = this.ledger;
    const isSettled = () =>
      account?.heldRecords === 0 || !(queue.isClosed || queue.holdsUpTo(lastNumber));
    const isReported = () => this.ledger.acknowledgedVersion >= version;
    this.#sender.hurry();
    await this.#sender.waitUntil(() => queue.isClosed || (isSettled() && isReported()), timeoutMs);
    return isSettled();
  }

  /** A short script lives for no heartbeat, so it does its share when it flushes or exits. */
  async sweep(timeoutMs: number): Promise<void> {
    this.#sender.sweep();
    await this.#sender.waitUntil(() => !this.#sender.sweeper?.isBusy, timeoutMs);
  }

  onIdle(): void {
    this.#releaseOpenRuns(true);
    if (!this.#isDrained && !this.#queue.isClosed) void this.#drainAtExit();
  }

  onExit(): void {
    this.#releaseOpenRuns(true);
    this.#close();
    this.#logUnreportedLosses();
  }

  onHidden(isUnloading: boolean): void {
    this.#releaseOpenRuns(isUnloading);
    this.#sender.hurry();
    if (!isUnloading) return;
    this.#queue.dropWaiting();
    void this.#sendLastReport();
  }

  #workload(): Workload {
    const workload = { queued: this.#queue.heldRecords, openRuns: 0, pausedRuns: 0 };
    for (const source of this.openRunSources) {
      const { openRuns, pausedRuns } = source.counts();
      workload.openRuns += openRuns;
      workload.pausedRuns += pausedRuns;
    }
    return workload;
  }

  #releaseOpenRuns(isEnding: boolean): void {
    for (const source of this.openRunSources) source.release?.(isEnding);
  }

  #poll(): void {
    for (const reference of this.#pollers) {
      const poll = reference.deref();
      if (poll) poll();
      else this.#pollers.delete(reference);
    }
  }

  #scheduleHeartbeat(): void {
    this.#heartbeat = startBackgroundTimer(HEARTBEAT_MS, () => {
      this.#scheduleHeartbeat();
      this.#poll();
      this.#spool?.checkIfStillFull();
      this.#sender.sendNow();
      this.#sender.sweep();
    });
  }

  async #drainAtExit(): Promise<void> {
    const queue = this.#queue;
    this.#isDrained = true;
    this.#poll();
    for (let round = 0; round < EXIT_ROUNDS; round++) {
      const heldBefore = queue.heldRecords;
      if ((await this.flush(EXIT_PATIENCE_MS)) || queue.heldRecords >= heldBefore) break;
    }
    // It stays open unless runs are stuck, since another `beforeExit` listener may start more work.
    if (queue.heldRecords) this.#close();
    else await this.sweep(EXIT_PATIENCE_MS);
    await this.#sayGoodbye();
  }

  #close(): void {
    if (this.#queue.isClosed) return;
    this.#poll();
    const { lossVersion } = this.ledger;
    const spooledRuns = this.#queue.close();
    this.onClose?.();
    clearTimeout(this.#heartbeat);
    this.#connection.saveLosses();
    this.#spool?.giveUpFiles();
    this.#sender.stop();
    // A run that was counted as dropped should not arrive after all.
    if (this.ledger.lossVersion > lossVersion) this.#connection.abortCalls();
    if (spooledRuns) {
      console.warn(`runtrace: ${spooledRuns} run(s) wait in the spool for the sidecar`);
    }
  }

  /** Not at once, so that runs which end after the close can share a file. */
  #giveUpFilesSoon(): void {
    this.#giveUpTimer ??= startBackgroundTimer(LATE_RUNS_MS, () => {
      this.#giveUpTimer = undefined;
      this.#spool?.giveUpFiles();
    });
  }

  async #sayGoodbye(): Promise<void> {
    const sender = this.#sender;
    // A report that arrived after the last one would make the sidecar expect more.
    await sender.waitUntil(() => !sender.jobs || this.#connection.contact === 'away', GOODBYE_MS);
    await this.#sendLastReport();
    this.#connection.abortCalls();
  }

  /** It has one try. Without it, the sidecar would take our silence for a fault. */
  async #sendLastReport(): Promise<void> {
    if (this.#connection.contact !== 'answers' && !this.ledger.hasUnreportedCounts) return;
    const keepAlive = startTimer(GOODBYE_MS, () => {});
    const request = { workload: this.#workload(), closing: true, timeoutMs: GOODBYE_MS };
    await this.#connection.sendOwn(request);
    clearTimeout(keepAlive);
  }

  #logUnreportedLosses(): void {
    if (!this.ledger.hasUnreportedLosses) return;
    const losses = this.ledger.describeLosses();
    console.warn(`runtrace: the sidecar has not heard of all lost runs: ${losses}`);
  }
}
