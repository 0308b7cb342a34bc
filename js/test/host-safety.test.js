// What needs no sidecar. The tests against a real one are in ../../tests/queue and ../../tests/js.
import assert from 'node:assert/strict';
import { mock, test } from 'node:test';
import { setImmediate } from 'node:timers/promises';
import { contentGate } from '../dist/content.js';
import { createSidecarExporter } from '../dist/fevex.js';
import { EventMemory } from '../dist/fevex-events.js';
import { OpenRuns } from '../dist/fevex-open-runs.js';
import { lifecycleListeners } from '../dist/host.js';
import { createPlugin } from '../dist/index.js';
import { masked } from '../dist/masking.js';
import { attachNom } from '../dist/nom.js';

mock.method(console, 'warn', () => {});
process.env.RUNTRACE_SPOOL_DIR = 'false';
const endpoint = 'http://127.0.0.1:0';
const hostile = new Proxy({}, { get: () => assert.fail('secret') });

test('what cannot be serialised is counted, not thrown', async () => {
  const exporter = createSidecarExporter({ endpoint });
  for (const junk of [undefined, null, 'text', hostile, []]) exporter.export(junk);
  assert.equal(exporter.stats().failed, 5);
  assert.equal(await exporter.shutdown({ timeoutMs: 0 }), false);
  assert.doesNotMatch(
    JSON.stringify(console.warn.mock.calls.map((call) => call.arguments)),
    /secret/,
  );
});

test('what would be withheld does not sink its run', async () => {
  const plugin = createPlugin({ endpoint, maxQueuedBytes: 10_000 });
  const cycle = {};
  cycle.self = cycle;
  for (const value of [cycle, 1n, 'x'.repeat(5000), 'x'.repeat(2 ** 24)]) {
    for (let n = 0; n < 5; n++) plugin.export({ runId: 'r', attributes: { value } });
  }
  const { queued, active } = plugin.stats();
  assert.equal(queued + active, 20);
  await plugin.shutdown({ timeoutMs: 0 });
});

test('a key of any length is masked', () => {
  assert.equal(masked(`sk-${'a'.repeat(2e7)}`), '[REDACTED]');
});

test('events and stats calls that misbehave are counted, not thrown', async () => {
  const exporter = createSidecarExporter({ endpoint });
  exporter.onEvent(hostile);
  exporter.watch(hostile);
  const nom = attachNom(
    { subscribeEvents: (listener) => listener(null) ?? (() => {}) },
    { endpoint },
  );
  await Promise.all([exporter.shutdown({ timeoutMs: 0 }), nom.shutdown({ timeoutMs: 0 })]);
  assert.deepEqual([exporter.stats().errors, nom.stats().errors], [2, 1]);
});

test('a bad option is refused at construction', () => {
  assert.throws(() => createPlugin({ maxQueued: 0 }), /maxQueued must be above 0/);
  assert.throws(() => createPlugin({ spoolDir: true }), /spoolDir must be a path or false/);
  assert.throws(() => createPlugin({ content: ['prompt'] }), /unknown content kind prompt/);
});

test('the gate leaves the trace that other exporters get as it is', () => {
  const span = {
    attributes: { constraints: ['x'], stepId: 's' },
    content: [{ kind: 'model.output' }],
  };
  const trace = { runId: 'r', spans: [span] };
  const before = structuredClone(trace);
  assert.equal(JSON.stringify(contentGate(false)(trace).spans[0].attributes), '{"stepId":"s"}');
  assert.deepEqual(trace, before);
});

test('what events leave behind is bounded', () => {
  const memory = new EventMemory();
  const openRuns = new OpenRuns();
  for (let n = 0; n < 30_000; n++) {
    openRuns.observe({ type: 'run.paused', runId: `open-${n}` }, { core: { guard() {} } });
    memory.observe({ type: 'run.failed', runId: `lost-${n}`, payload: { errorCode: 'X' } });
  }
  assert.deepEqual(openRuns.counts(), { openRuns: 10_000, pausedRuns: 10_000 });
  assert.equal(memory.complete({ runId: 'lost-0' }).code, undefined);
  assert.equal(memory.complete({ runId: 'lost-29999' }).code, 'X');
});

test('a code goes to the attempt that failed; copies and free text go nowhere', () => {
  const memory = new EventMemory();
  const see = (type, payload) => memory.observe({ type, runId: 'r', payload });
  see('tool.retrying', { step: 1, toolCallId: 'c', attempt: 2, errorCode: 'TIMEOUT' });
  see('tool.failed', { step: 1, toolCallId: 'c', errorCode: 'COPY', workflowStepId: 's' });
  see('tool.failed', { step: 1, toolCallId: 'c', errorCode: 'REFUSED' });
  see('run.failed', { errorCode: 'card 4111 was declined' });
  const span = (step, attempt) => ({
    status: 'failed',
    attributes: { step, toolCallId: 'c', attempt },
  });
  const trace = memory.complete({ runId: 'r', spans: [span(1, 1), span(1, 2), span(2, 1)] });
  const codes = [trace, ...trace.spans].map(({ code }) => code);
  assert.deepEqual(codes, [undefined, 'TIMEOUT', 'REFUSED', undefined]);
});

test('a detached nom plugin leaves nothing behind', async () => {
  const before = lifecycleListeners.size;
  attachNom({ subscribeEvents: () => () => {} }, { endpoint }).detach();
  await setImmediate();
  assert.equal(lifecycleListeners.size, before);
});

test('a nom request that never ends is closed after the stated time', async (context) => {
  context.mock.timers.enable({ apis: ['setTimeout'] });
  let emit;
  const subscribeEvents = (listener) => {
    emit = listener;
    return () => {};
  };
  const nom = attachNom({ subscribeEvents }, { endpoint, maxQueued: 10 });
  emit({ type: 'request-started', componentId: 'c', requestId: 'r', timestamp: Date.now() });
  context.mock.timers.tick(599_999);
  assert.equal(nom.stats().queued, 0);
  context.mock.timers.tick(1);
  assert.equal(nom.stats().queued + nom.stats().active, 1);
  context.mock.timers.reset();
  await nom.shutdown({ timeoutMs: 0 });
});
