/**
 * Calls the sidecar, and keeps what its answers tell: whether it is there, its policy, whether it
 * sweeps our folder, and how much of the ledger it has heard.
 *
 * - A loss that it has not heard of is in the spool, from `saveLosses` until it has.
 */

import type { Ledger } from './accounts.js';
import type { Encoder } from './encoder.js';
import { inBrowser } from './host.js';
import type { Settings } from './settings.js';
import type { Spool } from './spool.js';
import { type Answer, type Request, Transport } from './transport.js';

/** What an exporter has to do at the moment, for its report. */
export interface Workload {
  queued: number;
  openRuns: number;
  pausedRuns: number;
}

export interface OwnRequest extends Pick<Request, 'lines' | 'batchId' | 'timeoutMs'> {
  workload: Workload;
  closing?: boolean;
}

export class Connection {
  contact: 'unknown' | 'answers' | 'away' = 'unknown';
  /** Whether the sidecar would find our runs in the spool, should we die. */
  isSwept = false;
  readonly #transport: Transport;
  readonly #bornAt = performance.now();
  #savedVersion = 0;

  constructor(
    private readonly settings: Settings,
    private readonly spool: Spool | undefined,
    private readonly ledger: Ledger,
    private readonly encoder: Encoder,
  ) {
    this.#transport = new Transport(settings, spool?.folder?.name ?? '');
  }

  /** Sends it with our service and our report. Never rejects. */
  async sendOwn({ workload, closing, ...request }: OwnRequest): Promise<Answer> {
    const { ledger, spool } = this;
    const { version } = ledger;
    const report = {
      ...ledger.report(),
      ...workload,
      closing,
      uptimeSeconds: (performance.now() - this.#bornAt) / 1000,
      ephemeral: inBrowser,
      spoolFailing: spool?.problem !== undefined,
    };
    const answer = await this.send({ ...request, service: this.settings.service, report });
    if (answer.outcome === 'taken') {
      ledger.acknowledgedVersion = Math.max(ledger.acknowledgedVersion, version);
      if (!ledger.hasUnreportedLosses) spool?.removeReport();
    }
    return answer;
  }

  async send(request: Request): Promise<Answer> {
    const answer = await this.#transport.send(request);
    if (answer.outcome === 'taken') {
      this.contact = 'answers';
      this.isSwept = this.spool?.folder?.isClaimedBy(answer.sidecarId) ?? false;
      this.encoder.learn(answer.policy);
    } else if (answer.outcome === 'unavailable' || answer.outcome === 'unauthorized') {
      this.contact = 'away';
    }
    return answer;
  }

  saveLosses(): void {
    const { ledger } = this;
    if (!ledger.hasUnreportedLosses || ledger.lossVersion === this.#savedVersion) return;
    this.#savedVersion = ledger.lossVersion;
    this.spool?.saveReport(ledger.report());
  }

  abortCalls(): void {
    this.#transport.abortCalls();
  }
}
