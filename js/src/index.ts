import { type Plugin, PluginCore } from './plugin.js';
import type { Options } from './types.js';

export type { Plugin } from './plugin.js';
export type { Delivery, Failure, Options, RunTrace, Stats } from './types.js';

/** A queue for RunTraces from any runtime. Throws only for an option that makes no sense. */
export function createPlugin(options: Options = {}): Plugin {
  const core = new PluginCore(options);
  return { ...core.delivery(), export: (trace) => void core.put(trace) };
}
