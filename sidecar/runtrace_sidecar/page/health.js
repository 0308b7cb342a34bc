// The header: whether anything is being lost, and where traces go.

import { $, changed, clock, fill, h, number, set, table } from './dom.js';

const TONES = { exported: 'plain', pending: 'warn', failed: 'bad', dropped: 'bad' };
const MAX_REASONS_IN_SUMMARY = 3;

export function showProblem(text) {
  if (changed('problem', text)) set($('problem'), { textContent: text ?? '', hidden: !text });
}

export function drawHealth(status) {
  const { counters, backend, losses, plugins } = status;
  showProblem(status.journalProblem ?? (backend?.failing ? backend.lastError : null));
  if (!changed('health', status)) return;
  fill(
    $('counters'),
    Object.entries(TONES).map(([name, tone]) =>
      h(`div.${counters[name] ? tone : 'plain'}`, h('dt', name), h('dd', number(counters[name]))),
    ),
  );
  const textContent = `Retry ${number(counters.retryable)} failed`;
  set($('retry'), { textContent, hidden: !(backend && counters.retryable) });
  $('destination').textContent = backend
    ? `Traces go to ${backend.endpoint}`
    : 'Embedded mode: traces stay in this journal';
  $('demo-command').textContent = `runtrace demo --to ${location.origin}`;
  $('http-address').textContent = location.origin;
  $('grpc-address').textContent = status.grpc;

  const latest = losses.toSorted((a, b) => b.lastAt - a.lastAt);
  const live = plugins.filter((plugin) => plugin.live);
  const totals = new Map();
  for (const { outcome, stage, reason, count } of latest) {
    const kind = `${outcome} at ${stage} (${reason})`;
    totals.set(kind, count + (totals.get(kind) ?? 0));
  }
  const reasons = [...totals]
    .slice(0, MAX_REASONS_IN_SUMMARY)
    .map(([kind, count]) => `${number(count)} ${kind}`);
  const open = live.reduce((sum, plugin) => sum + plugin.openRuns, 0);
  $('health-summary').textContent = [
    ...(reasons.length ? reasons : ['Nothing lost']),
    `${live.length} live ${live.length === 1 ? 'plugin' : 'plugins'}, ${number(open)} open ${open === 1 ? 'run' : 'runs'}`,
  ].join(' · ');
  fill(
    $('health-tables'),
    latest.length > 0 &&
      table(['Lost', 'Runs', 'Service', 'Stage', 'Reason', 'Last'], latest.map(lossRow)),
    plugins.length > 0
      ? table(['Plugin', 'Last heard', 'Queued', 'Open runs', 'Paused'], plugins.map(pluginRow))
      : h('p.dim', 'No plugin is reporting.'),
    backend?.lastError &&
      h('p', `Last error, at ${clock(backend.lastErrorAt)}: ${backend.lastError}`),
    counters.partial > 0 &&
      h(
        'p',
        `${number(counters.partial)} run(s) were taken in part. To send them again whole: `,
        h('code', 'runtrace retry --all'),
      ),
  );
}

const lossRow = ({ outcome, count, service, stage, reason, lastAt }) => [
  outcome,
  number(count),
  service,
  stage,
  reason,
  clock(lastAt),
];

const pluginRow = ({ service, instance, heardAt, live, queued, openRuns, pausedRuns }) => [
  `${service} (${instance.slice(0, 6)})`,
  clock(heardAt) + (live ? '' : ', silent since'),
  ...[queued, openRuns, pausedRuns].map(number),
];
