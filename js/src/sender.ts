/**
 * Decides when to call the sidecar, and tries each batch until it is settled.
 *
 * - At most `concurrency` jobs run at once. Our own runs go before swept files.
 * - A batch keeps its records and its id across retries, so the sidecar counts its rejections once.
 * - Only `waitUntil` keeps the process alive.
 */

import type { Ledger } from './accounts.js';
import type { Connection, Workload } from './connection.js';
import { isHidden, startBackgroundTimer, startTimer, type Timer, warn } from './host.js';
import { type Batch, lineToSend, type Queue } from './queue.js';
import type { Spool } from './spool.js';
import { Sweeper } from './sweeper.js';
import { type Answer, KEEPALIVE_BYTES, MAX_BATCH_BYTES } from './transport.js';

/** How long a run may wait for others, if the sidecar would sweep it up should we die. */
const LINGER_MS = 2000;
/** Otherwise a run goes at once, but this long after the last batch, so that batches form. */
const PACE_MS = 100;
const FIRST_BACKOFF_MS = 50;
const MAX_BACKOFF_MS = 1000;

export interface SenderParts {
  concurrency: number;
  queue: Queue;
  spool: Spool | undefined;
  ledger: Ledger;
  connection: Connection;
  workload(): Workload;
}

export class Sender {
  jobs = 0;
  readonly sweeper: Sweeper | undefined;
  #isDue = false;
  #dueAt = Infinity;
  #sentAt = -Infinity;
  #timer: Timer | undefined;
  readonly #waiters = new Set<() => void>();
  readonly #backingOff = new Set<() => void>();

  constructor(private readonly parts: SenderParts) {
    const { spool, connection } = parts;
    this.sweeper =
      spool?.folder && new Sweeper(spool, spool.folder, (request) => connection.send(request));
  }

  sendSoon(): void {
    this.#sendBy(this.#sentAt + PACE_MS);
  }

  sendAfterLingering(): void {
    if (this.#dueAt === Infinity) this.#sendBy(performance.now() + LINGER_MS);
    else this.#startJobs();
  }

  /** Sends what waits, or else only the report. */
  sendNow(): void {
    this.#isDue = true;
    this.#startJobs();
  }

  /** Ends any lingering and any backoff. */
  hurry(): void {
    for (const wake of this.#backingOff) wake();
    if (this.parts.queue.hasWaiting || this.parts.ledger.hasUnreportedCounts) this.sendNow();
  }

  /** Starts on the folder's stale files, unless the sidecar is away or does that itself. */
  sweep(): void {
    const { connection, queue } = this.parts;
    if (connection.isSwept || connection.contact === 'away' || queue.isClosed) return;
    this.sweeper?.findStaleFiles();
    this.#startJobs();
  }

  /** Resolves to whether the condition came true in time. It is tested after each call. */
  waitUntil(condition: () => boolean, timeoutMs: number): Promise<boolean> {
    if (condition()) return Promise.resolve(true);
    return new Promise((resolve) => {
      const finish = (isMet: boolean) => {
        clearTimeout(timer);
        this.#waiters.delete(check);
        resolve(isMet);
      };
      const check = () => condition() && finish(true);
      const timer = startTimer(timeoutMs, () => finish(false));
      this.#waiters.add(check);
    });
  }

  /** Call it once the queue is closed. */
  stop(): void {
    clearTimeout(this.#timer);
    this.sweeper?.stop();
    for (const wake of this.#backingOff) wake();
    this.#tellWaiters();
  }

  #sendBy(moment: number): void {
    if (moment < this.#dueAt && !this.parts.queue.isClosed) {
      clearTimeout(this.#timer);
      this.#dueAt = moment;
      const delayMs = Math.max(0, moment - performance.now());
      this.#timer = startBackgroundTimer(delayMs, () => this.sendNow());
    }
    this.#startJobs();
  }

  #startJobs(): void {
    const { queue, concurrency } = this.parts;
    while (this.jobs < concurrency && !queue.isClosed) {
      if (this.#isDue || queue.hasFullBatch) void this.#run(this.#deliver(this.#take()));
      else if (this.sweeper?.hasFileToSend) void this.#run(this.sweeper.sendNextFile());
      else return;
    }
  }

  async #run(job: Promise<void>): Promise<void> {
    this.jobs++;
    await job.catch((error) => this.parts.ledger.countFault(error));
    this.jobs--;
    this.#startJobs();
    this.#tellWaiters();
  }

  #tellWaiters(): void {
    for (const check of this.#waiters) check();
  }

  #take(): Batch {
    const { queue } = this.parts;
    const batch = queue.take(isHidden() ? KEEPALIVE_BYTES : MAX_BATCH_BYTES);
    if (!isEmpty(batch)) this.#sentAt = performance.now();
    if (!queue.hasWaiting) {
      clearTimeout(this.#timer);
      this.#isDue = false;
      this.#dueAt = Infinity;
    }
    return batch;
  }

  async #deliver(first: Batch): Promise<void> {
    const { queue, ledger, connection } = this.parts;
    let batch = first;
    for (let backoffMs = FIRST_BACKOFF_MS; !queue.isClosed; ) {
      const wasInContact = connection.contact === 'answers';
      const answer = await this.#attempt(batch);
      if (queue.isClosed) return;
      if (answer.outcome === 'taken') {
        queue.settle(batch, answer.rejected);
        if (!wasInContact) this.sweep();
        return;
      }
      if (answer.outcome === 'too_large' && !isEmpty(batch)) {
        return this.#deliverInPieces(batch, answer.message);
      }
      if (isEmpty(batch) && !ledger.hasUnreportedCounts) return; // The next heartbeat will do.
      if (backoffMs === MAX_BACKOFF_MS || answer.outcome === 'unauthorized') {
        warn(answer.outcome, `${answer.message}. Runs wait in the queue`);
      }
      await this.#backOff(backoffMs);
      backoffMs = Math.min(2 * backoffMs, MAX_BACKOFF_MS);
      if (isEmpty(batch)) batch = this.#take();
    }
  }

  async #deliverInPieces(batch: Batch, why: string): Promise<void> {
    const { queue, ledger, connection } = this.parts;
    const pieces = queue.split(batch, why);
    connection.saveLosses();
    for (const piece of pieces) await this.#deliver(piece);
    if (ledger.hasUnreportedCounts) this.sendSoon();
  }

  async #attempt(batch: Batch): Promise<Answer> {
    const { queue, spool, connection } = this.parts;
    const lines = [...batch.entries.map(({ record }) => lineToSend(record)), ...batch.notices];
    const workload = this.parts.workload();
    workload.queued -= batch.entries.length;
    spool?.renewLeases();
    queue.setActive(batch, true);
    const answer = await connection.sendOwn({ lines, batchId: batch.id, workload });
    queue.setActive(batch, false);
    return answer;
  }

  #backOff(ms: number): Promise<void> {
    return new Promise((resolve) => {
      const wake = () => {
        clearTimeout(timer);
        this.#backingOff.delete(wake);
        resolve();
      };
      const timer = startBackgroundTimer(ms * (0.5 + Math.random() / 2), wake);
      this.#backingOff.add(wake);
    });
  }
}

const isEmpty = (batch: Batch) => !batch.entries.length && !batch.notices.length;
