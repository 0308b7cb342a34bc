/** Posts one request to the sidecar. */

import type { Report } from './accounts.js';
import { BATCH_BYTES } from './contract.js';
import type { AnsweredPolicy } from './encoder.js';
import { type Bytes, builtin, joinBytes, startBackgroundTimer, totalLength } from './host.js';
import { pathPrefix, type Settings } from './settings.js';

/** A batch of this size passes a proxy that allows 1 MiB. */
export const MAX_BATCH_BYTES = (BATCH_BYTES * 7) / 8;
/** A browser lets requests outlive their page only up to 64 KiB in all. */
export const KEEPALIVE_BYTES = 20_000;
const MAX_IDLE_SOCKETS = 4;

export interface Request {
  /** The body, a record a line. */
  lines?: Bytes[];
  service: string | undefined;
  /** Kept on a resend, so that the sidecar counts the batch's rejections once. */
  batchId?: string;
  report?: Report;
  timeoutMs?: number;
}

export interface Rejection {
  index: number;
  reason: string;
  issues: { path: string; message: string }[];
}

export interface Verdict {
  outcome: 'taken';
  rejected: Rejection[];
  policy?: AnsweredPolicy;
  sidecarId?: string;
}

export interface Refusal {
  outcome: 'too_large' | 'malformed' | 'unauthorized' | 'unavailable';
  message: string;
}

export type Answer = Verdict | Refusal;

interface Reply {
  status: number;
  text: string;
  hasRetryAfter: boolean;
}

type Headers = Record<string, string>;
type Post = (url: URL, headers: Headers, lines: Bytes[], signal: AbortSignal) => Promise<Reply>;

const postWithFetch: Post = async (url, headers, lines, signal) => {
  const body = joinBytes(lines);
  const keepalive = body.length <= KEEPALIVE_BYTES;
  const options = { method: 'POST', redirect: 'error', credentials: 'omit' } as const;
  const response = await fetch(url, { ...options, headers, body, signal, keepalive });
  const hasRetryAfter = response.headers.has('retry-after');
  return { status: response.status, text: await response.text(), hasRetryAfter };
};

// biome-ignore lint/suspicious/noExplicitAny: node:http, without depending on Node's types
type NodeHttp = any;

/** By module. All plugins share them, so that many plugins do not keep many sockets. */
const agents = new Map<NodeHttp, unknown>();

/** Unlike `fetch`, this ignores proxy variables, and its sockets do not keep a script alive. */
function postWithNode(http: NodeHttp): Post {
  if (!agents.has(http)) {
    agents.set(http, new http.Agent({ keepAlive: true, maxFreeSockets: MAX_IDLE_SOCKETS }));
  }
  return (url, headers, lines, signal) =>
    new Promise((resolve, reject) => {
      const options = { method: 'POST', agent: agents.get(http), headers, signal };
      const request = http.request(url, options, (response: NodeHttp) => {
        const hasRetryAfter = 'retry-after' in response.headers;
        let text = '';
        response.setEncoding('utf8').on('error', reject);
        response.on('data', (chunk: string) => {
          text += chunk;
        });
        response.on('end', () => resolve({ status: response.statusCode, text, hasRetryAfter }));
      });
      request.on('socket', (socket: NodeHttp) => socket.unref());
      request.on('error', reject).setHeader('content-length', totalLength(lines));
      // Joining them first would add a tenth to the plugin's CPU.
      for (const line of lines) request.write(line);
      request.end();
    });
}

export class Transport {
  readonly #post: Post;
  readonly #calls = new Set<AbortController>();

  constructor(
    private readonly settings: Settings,
    private readonly spoolName: string,
  ) {
    const http = builtin(settings.endpoint.protocol === 'https:' ? 'node:https' : 'node:http');
    this.#post = http ? postWithNode(http) : postWithFetch;
  }

  /** Never rejects. */
  async send(request: Request): Promise<Answer> {
    const where = `the sidecar at ${this.settings.endpoint.origin}`;
    const call = new AbortController();
    const timeoutMs = request.timeoutMs ?? this.settings.limits.timeoutMs;
    const timer = startBackgroundTimer(timeoutMs, () => call.abort());
    this.#calls.add(call);
    try {
      const headers = this.#headers(request);
      return interpret(
        await this.#post(this.#url(request), headers, request.lines ?? [], call.signal),
        where,
      );
    } catch {
      const cure = 'check that it runs, its --http address and, from a page, its --allow-origin';
      return { outcome: 'unavailable', message: `${where} does not answer; ${cure}` };
    } finally {
      clearTimeout(timer);
      this.#calls.delete(call);
    }
  }

  abortCalls(): void {
    for (const call of this.#calls) call.abort();
  }

  #url({ service }: Request): URL {
    const url = new URL(this.settings.endpoint);
    url.pathname = `${pathPrefix(url)}/v1/runs`;
    if (service) url.searchParams.set('service', service);
    // Also when it is empty, since it asks for the policy.
    url.searchParams.set('spool', this.spoolName);
    return url;
  }

  #headers({ batchId, report }: Request): Headers {
    const headers: Headers = { 'content-type': 'application/x-ndjson' };
    if (this.settings.token) headers.authorization = `Bearer ${this.settings.token}`;
    if (batchId) headers['idempotency-key'] = printable(batchId);
    if (report) headers['runtrace-report'] = printable(JSON.stringify(report));
    return headers;
  }
}

/** A swept file's name and report are not ours, and a header cannot hold every character. */
const printable = (text: string) => text.replace(/[^ -~]/g, '?');

function interpret({ status, text, hasRetryAfter }: Reply, where: string): Answer {
  // With Retry-After, a 413 is a quota, which says nothing about this batch.
  if (status === 413 && !hasRetryAfter) {
    return { outcome: 'too_large', message: `too large for ${where}` };
  }
  if (status === 401 || status === 403) {
    const message = `${where} refuses us; check the token against its --token`;
    return { outcome: 'unauthorized', message };
  }
  if (status === 200) {
    const { rejected, policy, sidecarId } = JSON.parse(text);
    if (Array.isArray(rejected)) return { outcome: 'taken', rejected, policy, sidecarId };
  }
  const outcome = status === 400 ? 'malformed' : 'unavailable';
  return { outcome, message: `${where} answers HTTP ${status}` };
}
