/**
 * Appends runs to files that outlive the host.
 *
 * - Only the current file is appended to, and a file holds one request's worth at most.
 * - A file is deleted when nothing in it is unacknowledged.
 * - No method throws. When a run cannot be written, `problem` says why.
 */

import type { Report } from './accounts.js';
import { BATCH_RUNS } from './contract.js';
import { type Line, toLine } from './encoder.js';
import { joinBytes, warn } from './host.js';
import { ignoringDiskErrors } from './node.js';
import type { Settings } from './settings.js';
import { OwnFile } from './spool-file.js';
import { SpoolFolder } from './spool-folder.js';
import { MAX_BATCH_BYTES } from './transport.js';

/** Listing more would hold up the host. */
const MAX_FILES = 10_000;
/** A writer measures the folder only when it starts a file, so it overshoots by one at most. */
const FILES_PER_LIMIT = 32;
const RETRY_MS = 250;

export class Spool {
  /** Undefined if this system can have none. */
  readonly folder: SpoolFolder | undefined;
  problem: 'full' | 'unusable' | undefined;
  readonly #service: string | null;
  readonly #header: Line;
  readonly #maxBytes: number;
  readonly #maxFileBytes: number;
  readonly #files = new Set<OwnFile>();
  #current: OwnFile | undefined;
  #reportFile: OwnFile | undefined;
  #roomBytes = 0;
  #retryAt = 0;

  constructor({ spoolRoot, endpoint, service, limits }: Settings) {
    this.#service = service ?? null;
    this.#header = toLine({ service: this.#service });
    this.#maxBytes = limits.maxQueuedBytes;
    this.#maxFileBytes = Math.min(MAX_BATCH_BYTES, limits.maxQueuedBytes / FILES_PER_LIMIT);
    try {
      this.folder = new SpoolFolder(spoolRoot, endpoint);
      this.folder.prepare(); // A sidecar can only claim a folder that is there.
    } catch (error) {
      this.#noteUnusable(error);
    }
  }

  /** The file that now ends with this line, if any. The line counts as unacknowledged. */
  append(line: Line, { pastLimit = false } = {}): OwnFile | undefined {
    if (!this.folder) return undefined;
    if (this.problem && !pastLimit && performance.now() < this.#retryAt) return undefined;
    let file = this.#current;
    try {
      if (!(file && this.#fits(file, line) && file.write(line))) {
        file = this.#startFile(this.folder, line, pastLimit);
      }
    } catch (error) {
      this.endCurrentFile();
      this.#noteUnusable(error);
      return undefined;
    }
    if (!file) return undefined;
    file.unacknowledged++;
    this.#roomBytes -= line.length;
    this.problem = undefined;
    return file;
  }

  acknowledge(file: OwnFile): void {
    file.unacknowledged--;
    this.#removeIfEmpty(file);
  }

  endCurrentFile(): void {
    const file = this.#current;
    this.#current = undefined;
    file?.close();
    if (file) this.#removeIfEmpty(file);
  }

  owns(name: string): boolean {
    return this.#ownFiles().some((file) => file.name === name);
  }

  /** The host may hold more of these runs than the files do, so nobody else should send them. */
  renewLeases(): void {
    for (const file of this.#ownFiles()) file.renewLease();
  }

  /** So that an idle host does not go on reporting a folder that has since been emptied. */
  checkIfStillFull(): void {
    const { folder } = this;
    if (this.problem !== 'full' || !folder) return;
    const room = ignoringDiskErrors(() => this.#measureRoom(folder)) ?? 0;
    if (room > this.#maxFileBytes) this.problem = undefined;
  }

  /** Written over the last one, since its counts, and so its length, only grow. */
  saveReport(report: Report): void {
    const { folder } = this;
    const line = toLine({ service: this.#service, report });
    const earlier = this.#reportFile;
    if (!folder || ignoringDiskErrors(() => earlier?.write(line, 0))) return;
    const file = ignoringDiskErrors(() => {
      folder.prepare();
      return new OwnFile(folder);
    });
    if (file && ignoringDiskErrors(() => file.write(line))) {
      this.#reportFile = file;
      earlier?.remove();
    } else {
      file?.remove();
    }
  }

  removeReport(): void {
    this.#reportFile?.remove();
    this.#reportFile = undefined;
  }

  giveUpFiles(): void {
    this.endCurrentFile();
    for (const file of this.#ownFiles()) file.giveUp();
    this.#files.clear();
  }

  #ownFiles(): OwnFile[] {
    return this.#reportFile ? [...this.#files, this.#reportFile] : [...this.#files];
  }

  #fits(file: OwnFile, { length }: Line): boolean {
    const hasRoom = length <= this.#roomBytes && file.bytes + length <= this.#maxFileBytes;
    return hasRoom && file.records < BATCH_RUNS;
  }

  #startFile(folder: SpoolFolder, line: Line, pastLimit: boolean): OwnFile | undefined {
    this.endCurrentFile();
    const header = this.#header;
    this.#roomBytes = this.#measureRoom(folder) - header.length;
    if (line.length > this.#roomBytes && !pastLimit) {
      this.#noteProblem('full', `${folder.path} is full`);
      return undefined;
    }
    const file = new OwnFile(folder);
    this.#current = file;
    this.#files.add(file);
    const isKept = file.write(joinBytes([header, line]));
    if (!isKept) throw new Error('a write outlasted its lease');
    return file;
  }

  #measureRoom(folder: SpoolFolder): number {
    const files = folder.list();
    if (files.length >= MAX_FILES) return 0;
    return files.reduce((room, file) => room - file.bytes, this.#maxBytes);
  }

  #removeIfEmpty(file: OwnFile): void {
    if (file.unacknowledged) return;
    if (file === this.#current) this.#current = undefined;
    this.#files.delete(file);
    file.remove();
  }

  #noteUnusable(error: unknown): void {
    const cause = error instanceof Error ? error.message : 'an unknown error';
    this.#noteProblem('unusable', `it cannot be written (${cause}); see RUNTRACE_SPOOL_DIR`);
  }

  #noteProblem(problem: 'full' | 'unusable', cause: string): void {
    if (problem !== this.problem) warn('spool', `runs cannot wait in the spool, since ${cause}`);
    this.problem = problem;
    this.#retryAt = performance.now() + RETRY_MS;
  }
}
