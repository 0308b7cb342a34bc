// When Fevex's open runs are shown. What the sidecar makes of them is tested in ../../tests/js.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate } from 'node:timers/promises';
import { OpenRuns } from '../dist/fevex-open-runs.js';

function observing({ mock }, findRecord) {
  mock.timers.enable({ apis: ['setTimeout'] });
  const openRuns = new OpenRuns();
  const notices = [];
  const exporter = { ledger: { instance: 'i' } };
  const core = { exporter, guard: (action) => action(), put: (notice) => notices.push(notice) };
  return {
    see: (type, runId) => openRuns.observe({ type, runId }, { core, findRecord }),
    async noticesAfter(ms) {
      mock.timers.tick(ms);
      await setImmediate();
      return notices
        .splice(0)
        .map((each) => `${each.agentName} ${each.status} ${each.spans.length}`);
    },
  };
}

test('a run shows after 2 s, and then on a change, at most every 2 s', async (context) => {
  const { see, noticesAfter } = observing(context, async (runId) => ({ agentName: runId }));
  see('run.started', 'short');
  see('run.started', 'long');
  assert.deepEqual(await noticesAfter(1999), []);
  see('run.completed', 'short');
  assert.deepEqual(await noticesAfter(1), ['long running 0']);
  see('model.started', 'long');
  assert.deepEqual(await noticesAfter(1999), []);
  assert.deepEqual(await noticesAfter(1), ['long running 1']);
  see('model.output.delta', 'long');
  assert.deepEqual(await noticesAfter(60_000), []);
  see('model.completed', 'long');
  see('run.paused', 'long');
  assert.deepEqual(await noticesAfter(1), ['long paused 0']);
});

test('a run whose store hangs shows all the same, and gets its name later', async (context) => {
  let answer;
  const record = new Promise((resolve) => {
    answer = resolve;
  });
  const { see, noticesAfter } = observing(context, () => record);
  see('run.started', 'r');
  assert.deepEqual(await noticesAfter(2000), []);
  assert.deepEqual(await noticesAfter(500), ['unknown running 0']);
  answer({ agentName: 'support' });
  await setImmediate();
  assert.deepEqual(await noticesAfter(1500), ['support running 0']);
});
