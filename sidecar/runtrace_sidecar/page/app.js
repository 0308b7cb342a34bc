// Keeps the page in step with the address bar and with the sidecar.

import { drawAgents } from './agents.js';
import { address, api, place, Refusal } from './api.js';
import { $, changed, fill, h, set } from './dom.js';
import { drawHealth, showProblem } from './health.js';
import { drawRuns, FILTERS } from './runs.js';
import { drawTrace } from './trace.js';

const POLL_MS = 1000;
const TREE_POLL_MS = 3000;
let timer;
let round = 0;
let tree = { id: null, at: 0 };

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  try {
    await load(() => mine === round);
    $('sign-in').hidden = true;
  } catch (error) {
    const locked = [401, 403].includes(error.status);
    $('sign-in').hidden = !locked;
    showProblem(error instanceof Refusal ? error.message : 'The sidecar does not answer.');
    if (locked) $('runs-view').hidden = $('agents-view').hidden = true;
    if (!(error instanceof Refusal || error instanceof TypeError)) reportError(error);
  }
  if (mine === round && !document.hidden) timer = setTimeout(refresh, POLL_MS);
}

async function load(isCurrent) {
  const { view, run, ...rest } = place();
  const query = Object.entries(rest).filter(([key]) => key === 'cursor' || FILTERS.includes(key));
  const isStale = tree.id !== run || Date.now() - tree.at > TREE_POLL_MS;
  const [status, { agents }, page, found] = await Promise.all([
    api('status'),
    api('agents'),
    view === 'agents' ? null : api('runs', query),
    run && isStale ? api(`runs/${encodeURIComponent(run)}`).catch(notFound) : null,
  ]);
  if (!isCurrent()) return;
  drawHealth(status);
  $('runs-view').hidden = !page;
  $('agents-view').hidden = Boolean(page);
  $('to-runs').ariaCurrent = page ? 'page' : null;
  $('to-agents').ariaCurrent = page ? null : 'page';
  if (!page) return drawAgents(agents);

  const isEmpty = !page.runs.length && !query.length && !run;
  $('welcome').hidden = !isEmpty;
  $('list').hidden = isEmpty;
  $('runs-view').classList.toggle('has-run', Boolean(run));
  drawRuns(page, run);
  for (const key of ['service', 'kind', 'name']) {
    const known = [...new Set(agents.map((agent) => agent[key]))];
    if (changed(key, known))
      fill(
        $(`known-${key}`),
        known.map((value) => set(h('option'), { value })),
      );
  }
  if (run && !found) return;
  tree = { id: run, at: Date.now() };
  $('trace').hidden = !found?.spans;
  $('hint').hidden = isEmpty || Boolean(found?.spans);
  const back = set(h('a.back', ' All runs'), { href: address({ run: '' }) });
  fill($('hint'), found ? [found.message, back] : 'Choose a run to see its trace.');
  if (found?.spans) drawTrace(found);
}

function notFound(error) {
  if (![404, 410].includes(error.status)) throw error;
  return error;
}

function go(target, { replace = false } = {}) {
  history[replace ? 'replaceState' : 'pushState'](null, '', target);
  if (replace) refresh();
  else arrive();
}

function arrive() {
  for (const name of FILTERS) $('filters').elements[name].value = place()[name] ?? '';
  refresh();
}

addEventListener('click', (event) => {
  const target = event.target.closest('a')?.getAttribute('href');
  if (!target?.startsWith('?') || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(target);
});
addEventListener('submit', (event) => event.preventDefault());
addEventListener('popstate', arrive);
document.addEventListener('visibilitychange', () => document.hidden || refresh());
$('filters').addEventListener('input', ({ target: { name, value } }) =>
  go(address({ [name]: name === 'id' ? value.trim() : value, cursor: '' }), { replace: true }),
);
$('sign-in').addEventListener('submit', ({ target }) => {
  sessionStorage.setItem('token', target.elements.token.value.trim());
  target.reset();
  refresh();
});
$('retry').addEventListener('click', () =>
  api('retry', {}, 'POST').then(refresh, (error) => showProblem(error.message)),
);
arrive();
