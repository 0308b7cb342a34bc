// Outcomes and latency per agent and per nom component.

import { $, changed, duration, fill, h, number, set, table } from './dom.js';

const STATUSES = ['completed', 'failed', 'cancelled', 'paused'];
const HEADINGS = [
  'Service',
  'Kind',
  'Completed',
  'Failed',
  'Cancelled',
  'Paused',
  'Mean',
  'p50',
  'p95',
  'Codes',
];

export function drawAgents(agents) {
  if (!changed('agents', agents)) return;
  const section = (title, noun, some) =>
    some.length > 0 && h('section', h('h2', title), table([noun, ...HEADINGS], some.map(row)));
  const focused = document.activeElement.href;
  fill(
    $('agents-view'),
    section(
      'Agents and workflows',
      'Name',
      agents.filter(({ kind }) => kind !== 'request'),
    ),
    section(
      'nom components',
      'Component',
      agents.filter(({ kind }) => kind === 'request'),
    ),
    h('p.dim', agents.length ? 'Since the sidecar started.' : 'No runs since the sidecar started.'),
  );
  [...$('agents-view').querySelectorAll('a')].find(({ href }) => href === focused)?.focus();
}

function row({ service, kind, name, statuses, codes, meanMs, p50UnderMs, p95UnderMs }) {
  const link = (selector, text, more) =>
    set(h(selector, text), { href: `?${new URLSearchParams({ service, name, ...more })}` });
  const under = (ms) => (ms === null ? '> 1 d' : `≤ ${duration(ms)}`);
  return [
    link('a', name),
    service,
    kind,
    ...STATUSES.map((status) =>
      statuses[status]
        ? link(status === 'failed' ? 'a.bad' : 'a', number(statuses[status]), { status })
        : h('span.dim', '0'),
    ),
    duration(meanMs),
    under(p50UnderMs),
    under(p95UnderMs),
    Object.entries(codes)
      .map(([code, count]) => `${code} ${number(count)}`)
      .join(', '),
  ];
}
