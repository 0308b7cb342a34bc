// The list of runs.

import { address, place } from './api.js';
import { $, badge, changed, clock, duration, fill, h, set } from './dom.js';

export const FILTERS = ['id', 'service', 'kind', 'name', 'session', 'status', 'delivery'];

export function drawRuns({ runs, next }, selected) {
  if (!changed('runs', [runs, next, location.search])) return;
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
    h('span.title', h('strong', run.name), ' ', isNotable && badge(run.status, run.code)),
    h('span.dim.end', duration(run.endedAt - run.startedAt)),
    h('small.dim', `${run.service} · ${run.kind} · ${clock(run.startedAt)} `, delivery(run)),
  );
  element.dataset.run = run.runId;
  return set(element, {
    href: address({ run: run.runId }),
    ariaCurrent: isSelected ? 'true' : null,
  });
}

export function delivery({ delivery, deliveryReason }) {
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
