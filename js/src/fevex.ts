/** A trace exporter for Fevex. */

import type { Exporter } from './exporter.js';
import { EventMemory, type FevexEvent } from './fevex-events.js';
import { type Observer, OpenRuns, type RunRecord } from './fevex-open-runs.js';
import { RuntimeStats, type StatsSource } from './fevex-stats.js';
import { type Plugin, PluginCore } from './plugin.js';
import type { Options } from './types.js';

interface FevexApp extends StatsSource {
  getRun?(runId: string): Promise<RunRecord | undefined>;
}

export interface SidecarExporter extends Plugin {
  /** Pass as Fevex's `onEvent` to show open runs, and to add error codes and compensation. */
  onEvent(event: FevexEvent): void;
  /** Names the app's open runs, and reports its own queue's losses and its compaction stats. */
  watch(app: object): void;
}

/** Shared, since a run may pause under one plugin and be resumed under another. */
const openRunsByExporter = new WeakMap<Exporter, OpenRuns>();

function openRunsOf(exporter: Exporter): OpenRuns {
  const openRuns = openRunsByExporter.get(exporter) ?? new OpenRuns();
  openRunsByExporter.set(exporter, openRuns);
  exporter.openRunSources.add(openRuns);
  return openRuns;
}

export function createSidecarExporter(options: Options = {}): SidecarExporter {
  const core = new PluginCore(options);
  const events = new EventMemory();
  const stats = new RuntimeStats(core.exporter.ledger);
  const openRuns = openRunsOf(core.exporter);
  const apps = new Set<FevexApp>();
  const observer: Observer = { core, findRecord };

  async function findRecord(runId: string): Promise<RunRecord | undefined> {
    for (const app of apps) {
      try {
        const record = await app.getRun?.(runId);
        if (record) return record;
      } catch {
        // The app's store is failing, which the host sees for itself. The run shows unnamed.
      }
    }
    return undefined;
  }

  function pollStats(): void {
    if (!apps.size) return;
    core.guard(() => stats.poll());
    core.exporter.reportCounts();
  }

  return {
    ...core.delivery(pollStats),
    export(trace) {
      stats.reached++;
      let completed = trace;
      core.guard(() => {
        completed = events.complete(trace);
      });
      if (core.put(completed)) core.guard(() => openRuns.forget(trace.runId));
      pollStats();
    },
    onEvent: (event) =>
      core.guard(() => {
        events.observe(event);
        openRuns.observe(event, observer);
      }),
    watch: (app) =>
      core.guard(() => {
        if (!apps.size) core.exporter.addPoller(pollStats);
        apps.add(app);
        stats.watch(app);
      }),
  };
}
