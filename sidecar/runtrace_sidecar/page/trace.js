// One trace: its totals, its waterfall, and the selected span.

import { address, api } from './api.js';
import { $, changed, clock, fill, h, number, set, table } from './dom.js';
import { showProblem } from './health.js';
import { delivery } from './runs.js';
import { drawWaterfall, select } from './waterfall.js';

let shownRun;
let selectedSpan;

export function drawTrace(tree) {
  const { run, runs, spans } = tree;
  // A waiting run's age is not drawn here, and must not cause a redraw.
  const states = runs.map((each) => (each.endedAt ? { ...each, ageMs: null } : each));
  const isSame = !changed('trace', [states, spans.length, location.search]);
  if (isSame && shownRun === run.runId) return;
  drawHead(tree);
  const kept = shownRun === run.runId ? spans.findIndex((s) => s.spanId === selectedSpan) : -1;
  const index = kept >= 0 ? kept : spans.findIndex((s) => s.isRun && s.runId === run.runId);
  const onSelect = (span) => {
    selectedSpan = span.spanId;
    drawSpan(
      span,
      runs.find(({ runId }) => runId === span.runId),
    );
  };
  shownRun = run.runId;
  drawWaterfall(spans, index, onSelect);
  if (kept >= 0) onSelect(spans[index]);
  else select(index);
}

function drawHead({ run, runs, spans, totals, traceUrl, truncated }) {
  const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? '' : 's'}`;
  const summary = [
    count(runs.length, 'run'),
    count(spans.filter((span) => !span.missing).length, 'span'),
    ...totals.summary,
  ];
  const onclick = () => download(run).catch((error) => showProblem(error.message));
  fill(
    $('trace-head'),
    set(h('a.back', '← Runs'), { href: address({ run: '' }) }),
    h('h2', run.name),
    delivery(run),
    h('span.dim', summary.join(' · ')),
    truncated && h('span.badge.warn', 'too large to show whole'),
    h(
      'span.end',
      traceUrl &&
        set(h('a', 'Open in backend'), { href: traceUrl, target: '_blank', rel: 'noreferrer' }),
      set(h('button', 'Download OTLP/JSON'), { type: 'button', onclick }),
    ),
    h('small.dim', 'trace ', h('code', run.traceId)),
  );
}

async function download({ runId, traceId }) {
  const otlp = await api(`runs/${encodeURIComponent(runId)}`, { format: 'otlp' });
  const href = URL.createObjectURL(new Blob([JSON.stringify(otlp)], { type: 'application/json' }));
  set(h('a'), { href, download: `trace-${traceId}.json` }).click();
  URL.revokeObjectURL(href);
}

const pairs = (attributes) =>
  Object.entries(attributes).map(([key, value]) => [
    key,
    typeof value === 'string' ? value : JSON.stringify(value),
  ]);

function drawSpan(span, run) {
  if (span.missing) {
    const why = 'It may be open or paused, lost or evicted, or it went to another sidecar.';
    return fill($('span'), h('h3', span.name), h('p', 'Run ', h('code', span.runId), `. ${why}`));
  }
  const events = (span.events ?? []).map(({ name, time, attributes }) => [
    name,
    clock(time),
    pairs(attributes).map((pair) => h('div', pair.join(' = '))),
  ]);
  const links = (span.links ?? []).map(({ relation, traceId }) => [
    relation ?? 'link',
    set(h('a', traceId), { href: address({ run: traceId }) }),
  ]);
  return fill(
    $('span'),
    h('h3', span.name, ' ', span.isRun && delivery(run)),
    events.length > 0 && table(['Event', 'Time', 'Attributes'], events),
    links.length > 0 && table(['Link', 'Trace'], links),
    table(['Attribute', 'Value'], pairs(span.attributes).sort()),
    span.droppedAttributes &&
      h('p.dim', `${span.droppedAttributes} more withheld by the content policy or a limit.`),
  );
}
