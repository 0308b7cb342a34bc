/**
 * A file that this process writes in the spool, under the lease rule of contract/spool.py.
 *
 * - After every write, whether or not it failed, the file ends with a whole line.
 * - A lease that has lapsed is never renewed, since a sweeper may be about to delete the file.
 */

import { JSON_SUFFIX, LEASE_SECONDS, STALE_SECONDS } from './contract.js';
import type { Line } from './encoder.js';
import { randomId } from './host.js';
import { ignoringDiskErrors, nodeModule } from './node.js';
import type { SpoolFolder } from './spool-folder.js';

const TOUCH_INTERVAL_MS = 1000;
let filesMade = 0;

export class OwnFile {
  readonly name = newFileName();
  bytes = 0;
  records = 0;
  unacknowledged = 0;
  readonly #fs = nodeModule('fs');
  readonly #path: string;
  #descriptor: number | undefined;
  #renewedAt = Date.now();
  #touchedAt = this.#renewedAt;

  /** Throws the disk's errors. */
  constructor(folder: SpoolFolder) {
    this.#path = `${folder.path}/${this.name}`;
    const descriptor = this.#fs.openSync(this.#path, 'wx', 0o600);
    this.#descriptor = descriptor;
    ignoringDiskErrors(() => folder.isOpenToGroup() && this.#fs.fchmodSync(descriptor, 0o660));
  }

  /** Whether nobody can have deleted the file first. Throws the disk's errors. */
  write(line: Line, position = this.bytes): boolean {
    const startedAt = Date.now();
    if (this.#descriptor === undefined || !this.#isLeased(startedAt)) return false;
    try {
      const written = this.#fs.writeSync(this.#descriptor, line, 0, line.length, position);
      if (written < line.length) throw new Error('the disk is full');
    } catch (error) {
      ignoringDiskErrors(() => this.#fs.ftruncateSync(this.#descriptor as number, this.bytes));
      this.close();
      throw error;
    }
    this.bytes = position + line.length;
    this.records++;
    if (!this.#isLeased(Date.now())) return false;
    this.#renewedAt = this.#touchedAt = startedAt;
    return true;
  }

  renewLease(): void {
    const now = Date.now();
    if (Math.abs(now - this.#touchedAt) < TOUCH_INTERVAL_MS) return;
    this.#touchedAt = now;
    if (this.#setModifiedAt(now) && this.#isLeased(Date.now())) this.#renewedAt = now;
  }

  /** Makes it anyone's to send at once. */
  giveUp(): void {
    this.close();
    this.#setModifiedAt(Date.now() - STALE_SECONDS * 1000);
  }

  close(): void {
    const descriptor = this.#descriptor;
    this.#descriptor = undefined;
    if (descriptor !== undefined) ignoringDiskErrors(() => this.#fs.closeSync(descriptor));
  }

  remove(): void {
    this.close();
    ignoringDiskErrors(() => this.#fs.unlinkSync(this.#path));
  }

  #isLeased(now: number): boolean {
    return now >= this.#renewedAt && now - this.#renewedAt < LEASE_SECONDS * 1000;
  }

  #setModifiedAt(ms: number): boolean | undefined {
    return ignoringDiskErrors(() => {
      this.#fs.utimesSync(this.#path, ms / 1000, ms / 1000);
      return true;
    });
  }
}

/** Unix nanoseconds, as in the Python plugin's names. A count stands in for the last six digits. */
function newFileName(): string {
  const milliseconds = String(Date.now()).padStart(14, '0');
  const count = String(filesMade++ % 1e6).padStart(6, '0');
  return `${milliseconds}${count}-${randomId().slice(0, 12)}${JSON_SUFFIX}`;
}
