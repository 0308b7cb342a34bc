/** Writes runs as JSON, by what is known of the sidecar's policy. */

import type { ContentGate } from './content.js';
import { type Bytes, toBytes } from './host.js';
import { Policy, type PolicyTerms } from './policy.js';
import type { RunTrace } from './types.js';

/** How much a run may carry beyond its screened form, if the sidecar may want it. */
const MAX_UNDECIDED_BYTES = 8 * 2 ** 20;
/** The same if its last answer says that it does not. It may have restarted with other flags. */
const MAX_UNWANTED_BYTES = 64 * 2 ** 10;
const NO_TERMS: PolicyTerms = { content: [], attributes: [] };
const METADATA_ONLY = new Policy(NO_TERMS);

/** A record in JSON, with its line feed. As bytes, it is encoded once for disk and network. */
export type Line = Bytes;

/** How much a record counts for. A part is a run only if it is the run's ending. */
export interface Amount {
  runs: number;
  /** Ended ones, the run's own included. */
  spans: number;
}

/** A run, a part of one, or a notice. */
export interface Encoded {
  runId: string;
  amount: Amount;
  isNotice: boolean;
  /** What may go to disk. */
  screened: Line;
  /** If there is more, all of it. It is sent in place of `screened` while there is room for it. */
  whole?: Line;
  /** Whether `screened` has all that the sidecar is known to want. */
  isScreenedEnough: boolean;
}

export interface AnsweredPolicy extends Partial<PolicyTerms> {
  redact?: readonly unknown[];
}

export class Encoder {
  #answered: string | undefined;
  #ofSidecar: Policy | undefined;
  #forDisk = METADATA_ONLY;

  /** An older sidecar tells no policy. */
  learn(policy: AnsweredPolicy | undefined): void {
    const answered = JSON.stringify(policy);
    if (answered === this.#answered) return;
    this.#answered = answered;
    this.#ofSidecar = policy ? new Policy({ ...NO_TERMS, ...policy }) : undefined;
    // Only the sidecar can redact, so until it has, no content may lie on disk.
    this.#forDisk = (!policy?.redact?.length && this.#ofSidecar) || METADATA_ONLY;
  }

  /** Throws for what is not a RunTrace that can be written as JSON. */
  encode(trace: RunTrace, gate: ContentGate): Encoded {
    // The usual run holds only metadata, which passes every gate and policy.
    const isPlain = METADATA_ONLY.screen(trace) === trace;
    const gated = isPlain ? trace : gate(trace);
    const kept = isPlain ? trace : this.#forDisk.screen(gated);
    if (!kept) throw new TypeError('not an object');
    const screened = toLine(kept);
    const isDecided = this.#forDisk === this.#ofSidecar;
    const whole = kept === gated ? undefined : this.#wholeLine(gated, screened, isDecided);
    return {
      runId: trace.runId,
      amount: amountOf(trace),
      isNotice: trace.part?.notice === true,
      screened,
      whole,
      isScreenedEnough: isDecided || !whole,
    };
  }

  #wholeLine(trace: RunTrace, screened: Line, isDecided: boolean): Line | undefined {
    const maxBytes = screened.length + (isDecided ? MAX_UNWANTED_BYTES : MAX_UNDECIDED_BYTES);
    let line = tryLine(trace, maxBytes);
    if (!line && !isDecided && this.#ofSidecar) {
      line = tryLine(this.#ofSidecar.screen(trace), maxBytes);
    }
    return line && !isSame(line, screened) ? line : undefined;
  }
}

export const toLine = (record: unknown): Line => toBytes(`${JSON.stringify(record)}\n`);

const isSame = (one: Line, other: Line) =>
  one.length === other.length && one.every((byte, index) => byte === other[index]);

/** What would be withheld must not sink its run, be it huge, a cycle or a BigInt. */
function tryLine(record: unknown, maxBytes: number): Line | undefined {
  try {
    const line = toLine(record);
    return line.length <= maxBytes ? line : undefined;
  } catch {
    return undefined;
  }
}

export function amountOf({ part, status, spans }: RunTrace): Amount {
  if (!part) return { runs: 1, spans: 1 + (Array.isArray(spans) ? spans.length : 0) };
  if (part.notice) return { runs: 0, spans: 0 };
  const runs = status === 'running' || part.late ? 0 : 1;
  return { runs, spans: runs + (spans ?? []).filter((span) => span.status !== 'running').length };
}
