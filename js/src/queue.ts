/**
 * The bounded queue between a host and its sidecar. A record is a run, or a part of one.
 *
 * - When `put` returns, the record is in the spool, if the spool works.
 * - Every run that was put is exported, failed, dropped, queued or active, and only one of these.
 * - A record counts against the bounds until it is settled. At a bound, records first give up
 *   what they hold beyond their screened form, and then the newest is dropped.
 * - A notice is neither spooled nor counted, and a run's next record replaces it.
 */

import {
  type Account,
  type Ledger,
  type LossKind,
  QUEUE_FULL,
  SHUTDOWN,
  TOO_LARGE,
} from './accounts.js';
import { BATCH_RUNS, MAX_RUN_BYTES } from './contract.js';
import type { Encoded, Line } from './encoder.js';
import { randomId } from './host.js';
import type { Limits } from './settings.js';
import type { Spool } from './spool.js';
import type { OwnFile } from './spool-file.js';
import { MAX_BATCH_BYTES, type Rejection } from './transport.js';

const MAX_NOTICES = 10_000;

export interface Entry {
  record: Encoded;
  account: Account;
  /** Rises in the order of arrival. */
  number: number;
  file: OwnFile | undefined;
}

export interface Batch {
  id: string;
  entries: Entry[];
  /** They follow the entries in the request. */
  notices: Line[];
  isActive: boolean;
}

export interface PutOptions {
  isSidecarAway: boolean;
  /** For the ending of a run that the sidecar shows as open, and otherwise always would. */
  pastLimit: boolean;
}

export const lineToSend = (record: Encoded) => record.whole ?? record.screened;

export class Queue {
  isClosed = false;
  heldRecords = 0;
  lastNumber = 0;
  #heldBytes = 0;
  #waiting: Entry[] = [];
  #waitingBytes = 0;
  readonly #batches = new Set<Batch>();
  /** The entries that hold a `whole` line, and are in no batch. */
  readonly #unscreened = new Set<Entry>();
  readonly #notices = new Map<string, Line>();

  constructor(
    private readonly limits: Limits,
    private readonly spool: Spool | undefined,
    private readonly ledger: Ledger,
  ) {}

  get hasWaiting(): boolean {
    return this.#waiting.length > 0 || this.#notices.size > 0;
  }

  /** Half of a small queue is a batch too: lingering must not be what fills the queue. */
  get hasFullBatch(): boolean {
    return (
      this.#waiting.length >= Math.min(BATCH_RUNS, this.limits.maxQueued / 2) ||
      this.#waitingBytes >= Math.min(MAX_BATCH_BYTES, this.limits.maxQueuedBytes / 2)
    );
  }

  /** Whether a record with this number, or a lower one, is unacknowledged. */
  holdsUpTo(number: number): boolean {
    const oldest = [this.#waiting[0], ...[...this.#batches].map((batch) => batch.entries[0])];
    return oldest.some((entry) => entry !== undefined && entry.number <= number);
  }

  putNotice(notice: Encoded): void {
    if (this.#notices.size < MAX_NOTICES) this.#notices.set(notice.runId, notice.screened);
  }

  /** Undefined if the record was lost. */
  put(record: Encoded, account: Account, options: PutOptions): Entry | undefined {
    const bytes = record.screened.length;
    this.#notices.delete(record.runId);
    if (bytes > MAX_RUN_BYTES || bytes > this.limits.maxQueuedBytes) {
      return this.lose(record, account, TOO_LARGE, `it is ${bytes} bytes`);
    }
    if (!this.#makeRoom(record) && !options.pastLimit) {
      return this.lose(
        record,
        account,
        QUEUE_FULL,
        'the queue is full; is the sidecar keeping up?',
      );
    }
    const file = this.spool?.append(record.screened, options);
    if (!file && this.isClosed) return this.lose(record, account, SHUTDOWN, 'it came too late');
    if (this.spool?.problem === 'full' && options.isSidecarAway) {
      return this.lose(record, account, QUEUE_FULL, 'the spool is full, and the sidecar is away');
    }
    const entry = { record, account, number: ++this.lastNumber, file };
    account.heldRecords++;
    account.heldRuns += record.amount.runs;
    if (this.isClosed) return entry;
    this.heldRecords++;
    this.#heldBytes += bytesHeldBy(record);
    this.#waitingBytes += lineToSend(record).length;
    this.#waiting.push(entry);
    if (record.whole) this.#unscreened.add(entry);
    return entry;
  }

  lose(
    { runId, amount }: Pick<Encoded, 'runId' | 'amount'>,
    account: Account,
    kind: LossKind,
    message: string,
  ): undefined {
    if (!amount.spans) return; // It only showed progress.
    this.ledger.countLoss(kind, amount);
    account.lose({ runId, outcome: kind.outcome, reason: kind.reason, message }, amount);
  }

  /** An empty batch carries only the report. */
  take(maxBytes: number): Batch {
    let count = 0;
    let bytes = 0;
    const fits = (line: Line) => count < BATCH_RUNS && (!count || bytes + line.length <= maxBytes);
    for (const entry of this.#waiting) {
      const line = lineToSend(entry.record);
      if (!fits(line)) break;
      count++;
      bytes += line.length;
      this.#unscreened.delete(entry);
    }
    const batch = this.#addBatch(this.#waiting.splice(0, count));
    this.#waitingBytes -= bytes;
    // Then the file can go with this batch's answer, and no run in it is sent twice.
    if (!this.#waiting.length) this.spool?.endCurrentFile();
    for (const [runId, line] of this.#notices) {
      if (!fits(line)) break;
      count++;
      bytes += line.length;
      batch.notices.push(line);
      this.#notices.delete(runId);
    }
    return batch;
  }

  setActive(batch: Batch, isActive: boolean): void {
    if (batch.isActive === isActive) return;
    batch.isActive = isActive;
    for (const { account, record } of batch.entries) {
      account.activeRuns += isActive ? record.amount.runs : -record.amount.runs;
    }
  }

  /** The sidecar has counted its own rejections, so they are not reported to it. */
  settle(batch: Batch, rejected: Rejection[]): void {
    const rejections = new Map(rejected.map((each) => [each.index, each]));
    this.#batches.delete(batch);
    for (const [index, entry] of batch.entries.entries()) {
      const { runId, amount } = entry.record;
      const rejection = rejections.get(index);
      this.#release(entry);
      if (rejection) {
        const message = rejection.issues.map((each) => `${each.path}: ${each.message}`).join('; ');
        entry.account.lose({ runId, outcome: 'failed', reason: rejection.reason, message }, amount);
      } else {
        entry.account.exported += amount.runs;
      }
    }
  }

  /** What to send in place of a batch that is too large. A record that is so alone has failed. */
  split(batch: Batch, why: string): Batch[] {
    const { entries, notices } = batch;
    this.#batches.delete(batch);
    if (entries.length + notices.length > 1) {
      const half = Math.ceil(entries.length / 2);
      const earlierNotices = entries.length ? 0 : Math.ceil(notices.length / 2);
      return [
        this.#addBatch(entries.slice(0, half), notices.slice(0, earlierNotices)),
        this.#addBatch(entries.slice(half), notices.slice(earlierNotices)),
      ];
    }
    const [entry] = entries;
    if (entry?.record.whole) {
      this.#keepOnlyScreened(entry.record);
      return [this.#addBatch(entries)];
    }
    if (entry) this.#drop(entry, TOO_LARGE, why);
    return [];
  }

  /** For a page that is going away: what is not in a batch by now never will be. */
  dropWaiting(): void {
    for (const entry of this.#waiting.splice(0)) this.#drop(entry, SHUTDOWN, 'the page was left');
    this.#waitingBytes = 0;
    this.#unscreened.clear();
  }

  /** Drops what the spool cannot take. The rest stays queued: returns how many runs that is. */
  close(): number {
    const batches = [...this.#batches];
    let spooledRuns = 0;
    for (const batch of batches) this.setActive(batch, false);
    for (const entry of [...batches.flatMap((batch) => batch.entries), ...this.#waiting]) {
      entry.file ??= this.spool?.append(entry.record.screened);
      if (entry.file) spooledRuns += entry.record.amount.runs;
      else this.#drop(entry, SHUTDOWN, 'it was left unsent');
    }
    this.isClosed = true;
    this.#waiting = [];
    this.heldRecords = this.#heldBytes = this.#waitingBytes = 0;
    for (const each of [this.#batches, this.#unscreened, this.#notices]) each.clear();
    return spooledRuns;
  }

  /** Whether the record fits, if need be without its `whole` line, or without those of others. */
  #makeRoom(record: Encoded): boolean {
    const { maxQueued, maxQueuedBytes } = this.limits;
    if (this.heldRecords >= maxQueued) return false;
    const fits = () => this.#heldBytes + bytesHeldBy(record) <= maxQueuedBytes;
    if (fits()) return true;
    record.whole = undefined;
    for (const entry of this.#unscreened) {
      if (fits()) break;
      this.#waitingBytes -= lineToSend(entry.record).length - entry.record.screened.length;
      this.#keepOnlyScreened(entry.record);
      this.#unscreened.delete(entry);
    }
    return fits();
  }

  #keepOnlyScreened(record: Encoded): void {
    this.#heldBytes -= record.whole?.length ?? 0;
    record.whole = undefined;
  }

  #addBatch(entries: Entry[], notices: Line[] = []): Batch {
    const batch = { id: randomId(), entries, notices, isActive: false };
    if (entries.length) this.#batches.add(batch);
    return batch;
  }

  #drop(entry: Entry, kind: LossKind, message: string): void {
    this.#release(entry);
    this.lose(entry.record, entry.account, kind, message);
  }

  #release({ record, account, file }: Entry): void {
    this.heldRecords--;
    this.#heldBytes -= bytesHeldBy(record);
    account.heldRecords--;
    account.heldRuns -= record.amount.runs;
    if (file) this.spool?.acknowledge(file);
  }
}

const bytesHeldBy = (record: Encoded) => record.screened.length + (record.whole?.length ?? 0);
