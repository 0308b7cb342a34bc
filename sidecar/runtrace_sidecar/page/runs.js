// The list of runs.

import { address, place } from './api.js';
import { $, badge, changed, clock, duration, fill, h, set } from './dom.js';

export const FILTERS = ['id', 'service', 'kind', 'name', 'session', 'status', 'delivery'];

export function drawRuns({ runs, next }, selected) {
  const shown = runs.map((run) => ({ ...run, ageMs: run.ageMs && duration(run.ageMs) }));
  if (!changed('runs', [shown, next, location.search])) return;
  const focused = document.activeElement.dataset.run;
  const links = runs.map((run) => link(run, run.runId === selected));
  fill(
    $('runs'),
    links.map((each) => h('li', each)),
  );
  links.find((each) => each.dataset.run === focused)?.focus({ preventScroll: true });
  fill(
    $('paging'),
    !runs.length && h('span.dim', 'No runs match.'),
    place().cursor && set(h('a', '← Newest'), { href: address({ cursor: '' }) }),
    next && set(h('a', 'Older →'), { href: address({ cursor: next }) }),
  );
}

function link(run, isSelected) {
  const isNotable = run.status !== 'completed' || run.code;
  const element = h(
    'a',
    h('span.title', h('strong', run.name), ' ', isNotable && badge(run.status, detail(run))),
    h('span.dim.end', duration(run.endedAt ? run.endedAt - run.startedAt : run.ageMs)),
    h('small.dim', `${run.service} · ${run.kind} · ${clock(run.startedAt)} `, delivery(run)),
  );
  element.dataset.run = run.runId;
  return set(element, {
    href: address({ run: run.runId }),
    ariaCurrent: isSelected ? 'true' : null,
  });
}

function detail({ status, code, currentSpan, ageMs }) {
  if (currentSpan) return `in ${currentSpan.name}`;
  return status === 'paused' && ageMs !== null ? `waiting for ${duration(ageMs)}` : code;
}

export function delivery({ delivery, deliveryReason }) {
  if (!delivery) return null;
  const element = badge(delivery, deliveryReason);
  if (delivery === 'failed') element.prepend('export ');
  return element;
}

$('runs').addEventListener('keydown', (event) => {
  const sibling = { ArrowDown: 'nextElementSibling', ArrowUp: 'previousElementSibling' }[event.key];
  if (!sibling) return;
  event.preventDefault();
  event.target.closest('li')?.[sibling]?.firstElementChild.focus();
});
