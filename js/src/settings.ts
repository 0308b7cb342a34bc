/** Reads the options and the environment once. */

import { env, onNode } from './host.js';
import type { Options } from './types.js';

export interface Limits {
  maxQueued: number;
  maxQueuedBytes: number;
  concurrency: number;
  timeoutMs: number;
}

/** Plugins whose settings are equal share one exporter. */
export interface Settings {
  endpoint: URL;
  service: string | undefined;
  token: string | undefined;
  limits: Limits;
  hasSpool: boolean;
  /** Undefined is the default one. */
  spoolRoot: string | undefined;
}

/** Throws for an option that makes no sense. */
export function readSettings(options: Options): Settings {
  const limits: Limits = {
    maxQueued: options.maxQueued ?? 100_000,
    maxQueuedBytes: options.maxQueuedBytes ?? 64 * 2 ** 20,
    concurrency: options.concurrency ?? 2,
    timeoutMs: options.timeoutMs ?? 10_000,
  };
  for (const [name, value] of Object.entries(limits)) {
    if (!(value > 0)) throw new RangeError(`${name} must be above 0`);
  }
  const spoolDir =
    options.spoolDir === false ? 'false' : options.spoolDir || env('RUNTRACE_SPOOL_DIR');
  if (spoolDir !== undefined && typeof spoolDir !== 'string') {
    throw new TypeError('spoolDir must be a path or false');
  }
  const address = options.endpoint || env('RUNTRACE_URL') || 'http://127.0.0.1:4328';
  const isUrl = /^\/|:\/\//.test(address);
  return {
    endpoint: new URL(isUrl ? address : `http://${address}`, globalThis.location?.href),
    service: options.service || env('OTEL_SERVICE_NAME'),
    token: options.token || env('RUNTRACE_TOKEN'),
    limits,
    hasSpool: onNode && spoolDir?.toLowerCase() !== 'false',
    spoolRoot: spoolDir,
  };
}

/** The path under which a proxy serves the sidecar, or '' for none. */
export const pathPrefix = (endpoint: URL) => endpoint.pathname.replace(/\/$/, '');
