/** The parts of a RunTrace that the plugin looks at. docs/api.md lists them all. */
export interface RunTrace extends Described {
  readonly runId: string;
  readonly spans?: readonly Described[];
  readonly part?: Part;
}

/** Marks a record as one of several for its run. See `Part` in the .proto. */
export interface Part {
  readonly number: number;
  readonly instance?: string;
  readonly late?: boolean;
  readonly notice?: boolean;
}

export interface Described {
  readonly status?: string;
  readonly code?: string;
  readonly attributes?: Attributes;
  readonly annotations?: readonly Annotation[];
  readonly content?: readonly { readonly kind: string }[];
}

export interface Annotation {
  readonly name: string;
  readonly timestamp: string;
  readonly attributes?: Attributes;
}

export type Attributes = Readonly<Record<string, unknown>>;

export interface Options {
  /** The sidecar's HTTP address. Default: `RUNTRACE_URL`, else `http://127.0.0.1:4328`. */
  endpoint?: string;
  /** `service.name`. Default: `OTEL_SERVICE_NAME`, else the sidecar's. */
  service?: string;
  /** The sidecar's `--token`. Default: `RUNTRACE_TOKEN`. */
  token?: string;
  /** The kinds of content that may leave the host, or `true` for all. Default: none. */
  content?: boolean | readonly string[];
  /**
   * The folder where runs wait on disk, or `false` for none. Browsers have none. Default:
   * `RUNTRACE_SPOOL_DIR`, else the sidecar's default, under the temporary folder.
   */
  spoolDir?: string | false;
  /** How many unsent runs are held. Past it, the newest is dropped. Default: 100,000. */
  maxQueued?: number;
  /** The same bound in bytes of JSON, for memory and for the spool. Default: 64 MiB. */
  maxQueuedBytes?: number;
  /** How many calls to the sidecar may be in flight. Default: 2. */
  concurrency?: number;
  /** The deadline of each call. A call that misses it is tried again. Default: 10,000. */
  timeoutMs?: number;
  /** How many of the latest losses `stats().failures` keeps. Default: 100. */
  retainedFailures?: number;
}

export interface Failure {
  runId: string;
  outcome: 'failed' | 'dropped';
  reason: string;
  message: string;
}

/** Counts of runs; they never overlap. `exported` means that the sidecar has the run on disk. */
export interface Stats {
  exported: number;
  failed: number;
  dropped: number;
  queued: number;
  active: number;
  failures: Failure[];
  /** Faults of the plugin that were kept from the host. */
  errors: number;
}

/** No method throws or rejects. */
export interface Delivery {
  /**
   * Sends at once, and waits at most `timeoutMs` (default 5,000). True only if the sidecar has all
   * that was exported before the call, and nothing was lost since the last flush.
   */
  flush(options?: { timeoutMs?: number }): Promise<boolean>;
  /** Flushes and stops. What is left then stays in the spool, or else is dropped, and logged. */
  shutdown(options?: { timeoutMs?: number }): Promise<boolean>;
  stats(): Stats;
}
