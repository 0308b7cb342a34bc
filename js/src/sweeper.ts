/**
 * Sends the files that other processes left in a folder that the sidecar does not sweep.
 *
 * - A file goes only after the sidecar has answered for all of it.
 * - Its batches and losses go under the file's name, as in the sidecar's own sweep. So they count
 *   once, however often and by whomever the file is swept.
 */

import { type LossKind, ONE_RUN, type Report, TOO_LARGE } from './accounts.js';
import { JSON_SUFFIX, MAX_AGE_SECONDS, STALE_SECONDS } from './contract.js';
import { type Amount, amountOf } from './encoder.js';
import { toBytes, warn } from './host.js';
import { ignoringDiskErrors, nodeModule } from './node.js';
import type { Spool } from './spool.js';
import type { SpoolFile, SpoolFolder } from './spool-folder.js';
import type { Answer, Request } from './transport.js';

const EXPIRED: LossKind = { outcome: 'dropped', stage: 'spool', reason: 'expired' };
const CUT_SHORT: LossKind = { outcome: 'dropped', stage: 'spool', reason: 'cut_short' };

interface Contents {
  service?: string;
  report?: Report;
  records: string[];
  isCutShort: boolean;
}

export class Sweeper {
  #stale: string[] = [];
  /** Files that we may not read or delete. */
  #stuck = new Set<string>();
  #isSending = false;

  constructor(
    private readonly spool: Spool,
    private readonly folder: SpoolFolder,
    private readonly send: (request: Request) => Promise<Answer>,
  ) {}

  get isBusy(): boolean {
    return this.#isSending || this.#stale.length > 0;
  }

  get hasFileToSend(): boolean {
    return !this.#isSending && this.#stale.length > 0;
  }

  findStaleFiles(): void {
    if (this.isBusy) return;
    const names = (ignoringDiskErrors(() => this.folder.list()) ?? [])
      .filter((file) => file.name.endsWith(JSON_SUFFIX) && ageSeconds(file) >= STALE_SECONDS)
      .map((file) => file.name);
    this.#stuck = new Set(names.filter((name) => this.#stuck.has(name)));
    this.#stale = names.filter((name) => !this.#stuck.has(name) && !this.spool.owns(name));
  }

  stop(): void {
    this.#stale = [];
  }

  async sendNextFile(): Promise<void> {
    const name = this.#stale.shift() as string;
    this.#isSending = true;
    try {
      // Looked at again, since its writer may have come back.
      const file = this.folder.find(name);
      if (!file || ageSeconds(file) < STALE_SECONDS) return;
      if (await this.#sendFile(file)) nodeModule('fs').unlinkSync(file.path);
    } catch (error) {
      const { code, message } = error as { code?: string; message: string };
      if (code === 'ENOENT') return; // Another sweeper came first.
      this.#stuck.add(name);
      warn('sweep', `cannot sweep the spool: ${message}; check its permissions`);
    } finally {
      this.#isSending = false;
    }
  }

  async #sendFile(file: SpoolFile): Promise<boolean> {
    const { service, report, records, isCutShort } = parse(this.folder.read(file.name));
    if (report && !(await this.#sendReport(report, service))) return false;
    const isSettled =
      ageSeconds(file) > MAX_AGE_SECONDS
        ? await this.#sendLoss(EXPIRED, totalAmount(records), file.name, service)
        : await this.#sendRecords(records, file.name, service);
    return isSettled && (!isCutShort || this.#sendLoss(CUT_SHORT, ONE_RUN, file.name, service));
  }

  async #sendRecords(records: string[], batchId: string, service?: string): Promise<boolean> {
    if (!records.length) return true;
    const lines = [toBytes(records.join('\n'))];
    const answer = await this.send({ lines, batchId, service });
    if (answer.outcome !== 'too_large') return this.#isTaken(answer);
    const half = Math.floor(records.length / 2);
    if (!half) return this.#sendLoss(TOO_LARGE, totalAmount(records), batchId, service);
    return (
      (await this.#sendRecords(records.slice(0, half), `${batchId}a`, service)) &&
      this.#sendRecords(records.slice(half), `${batchId}b`, service)
    );
  }

  #sendLoss(kind: LossKind, { runs, spans }: Amount, instance: string, service?: string) {
    return this.#sendReport({ instance, losses: [{ ...kind, count: runs, spans }] }, service);
  }

  /** Marked so that the sidecar does not wait to hear more of that instance. */
  async #sendReport(counts: Report, service?: string): Promise<boolean> {
    const report = { ...counts, closing: true, ephemeral: true };
    return this.#isTaken(await this.send({ service, report }));
  }

  /** A file that the sidecar cannot read must not hold up those behind it. */
  #isTaken({ outcome }: Answer): boolean {
    if (outcome === 'unavailable' || outcome === 'unauthorized') this.stop();
    return outcome === 'taken';
  }
}

const ageSeconds = (file: SpoolFile) => (Date.now() - file.modifiedAtMs) / 1000;

function parse(text: string): Contents {
  const lines = text.split('\n');
  const isCutShort = lines.pop() !== '';
  try {
    const { service, report } = JSON.parse(lines.shift() ?? '{}');
    return { service: service ?? undefined, report, records: lines.filter(Boolean), isCutShort };
  } catch {
    return { records: [], isCutShort: true };
  }
}

function totalAmount(records: string[]): Amount {
  const total = { runs: 0, spans: 0 };
  for (const record of records) {
    const { runs, spans } = amountOfLine(record);
    total.runs += runs;
    total.spans += spans;
  }
  return total;
}

function amountOfLine(record: string): Amount {
  try {
    return amountOf(JSON.parse(record));
  } catch {
    return ONE_RUN;
  }
}
