// Draws only the rows that are in view, so that a tree of any size scrolls smoothly.

import { $, badge, duration, fill, h, set } from './dom.js';
import { timeline } from './timeline.js';

const ROW_HEIGHT = 26;
const OVERSCAN = 10;
const MAX_INDENT = 12;
const MAX_MARKS = 50;
const STATUSES_WITH_A_COLOUR = ['failed', 'cancelled', 'paused', 'running'];
const view = $('waterfall');
let shown = { spans: [] };

export function drawWaterfall(spans, selected, onSelect) {
  const line = timeline(spans);
  shown = { spans, line, selected, onSelect };
  $('rows').style.height = `${spans.length * ROW_HEIGHT}px`;
  const breaks = line.breaks
    .slice(0, MAX_MARKS)
    .map(({ start, end }) => place(h('span.break', `⋯ ${duration(end - start)} ⋯`), start, end));
  fill(
    $('axis'),
    h('div.lane', h('span', '0'), breaks, h('span', duration(line.end - line.start))),
  );
  paint();
}

export function select(index) {
  shown.selected = Math.max(0, Math.min(index, shown.spans.length - 1));
  const top = shown.selected * ROW_HEIGHT;
  view.scrollTop = Math.min(top, Math.max(view.scrollTop, top + ROW_HEIGHT - view.clientHeight));
  paint();
  shown.onSelect(shown.spans[shown.selected]);
}

function paint() {
  const first = Math.max(0, Math.floor(view.scrollTop / ROW_HEIGHT) - OVERSCAN);
  const count = Math.ceil(view.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN;
  fill(
    $('rows'),
    shown.spans.slice(first, first + count).map((span, at) => row(span, first + at)),
  );
  view.setAttribute('aria-activedescendant', `row-${shown.selected}`);
}

function place(element, start, end = start) {
  const { percent } = shown.line;
  Object.assign(element.style, {
    left: `${percent(start)}%`,
    width: `${percent(end) - percent(start)}%`,
  });
  return element;
}

function row(span, index) {
  const value = span.attributes ?? {};
  const kind = span.isRun
    ? 'run'
    : ({ model: 'model', tool: 'tool' }[value['runtrace.span.kind']] ?? 'step');
  const tone = STATUSES_WITH_A_COLOUR.find((status) => status === value['runtrace.status']);
  const label = h(
    'div.label',
    h(span.isRun ? 'strong' : 'span', span.name),
    span.missing ? badge('missing') : (span.facts ?? []).map(fact),
  );
  label.style.paddingLeft = `${8 + 14 * Math.min(span.depth, MAX_INDENT)}px`;
  const marks = (span.events ?? [])
    .slice(0, MAX_MARKS)
    .map((event) => set(place(h('i.mark'), event.time), { title: event.name }));
  const breaks = shown.line.breaks
    .slice(0, MAX_MARKS)
    .map(({ start, end }) => place(h('i.break'), start, end));
  const bar = place(h(`i.bar.${tone ?? kind}`), span.startedAt, span.endedAt);
  const element = h(
    span.missing ? 'div.row.missing' : 'div.row',
    label,
    h('div.lane', !span.missing && bar, breaks, marks),
    h('span.dim.took', !span.missing && duration(span.endedAt - span.startedAt)),
  );
  element.style.top = `${index * ROW_HEIGHT}px`;
  const ariaSelected = String(index === shown.selected);
  return set(element, {
    id: `row-${index}`,
    role: 'treeitem',
    ariaLevel: span.depth + 1,
    ariaSelected,
  });
}

function fact({ tone, text, detail }) {
  return h(
    tone === 'quiet' ? 'span.dim' : `span.badge.${tone}`,
    detail ? `${text}: ${detail}` : text,
  );
}

view.addEventListener('scroll', paint, { passive: true });
new ResizeObserver(() => requestAnimationFrame(paint)).observe(view);
view.addEventListener('click', ({ target }) => {
  const id = target.closest('.row')?.id;
  if (id) select(Number(id.slice('row-'.length)));
});
view.addEventListener('keydown', (event) => {
  const page = Math.floor(view.clientHeight / ROW_HEIGHT);
  const all = shown.spans.length;
  const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: all, Home: -all }[
    event.key
  ];
  if (!step) return;
  event.preventDefault();
  select(shown.selected + step);
});
