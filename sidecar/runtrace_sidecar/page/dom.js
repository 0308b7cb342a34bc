// Builds elements. Text only ever becomes text nodes, so nothing from a run can act as markup.

export const $ = (id) => document.getElementById(id);

/** `h('span.dim', 'text', child)`. Children that are false, null or undefined are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = document.createElement(tag);
  element.className = classes.join(' ');
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const set = (element, properties) => Object.assign(element, properties);

export function table(headings, rows) {
  const line = (cell, values) =>
    h(
      'tr',
      values.map((value) => h(cell, value)),
    );
  return h(
    'table',
    h('thead', line('th', headings)),
    h(
      'tbody',
      rows.map((row) => line('td', row)),
    ),
  );
}

const drawn = new Map();

/** Whether `data` differs from the last call's. Redrawing what is the same would lose selections. */
export function changed(part, data) {
  const text = JSON.stringify(data);
  return drawn.get(part) !== text && Boolean(drawn.set(part, text));
}

export const number = (value) => value.toLocaleString('en', { maximumSignificantDigits: 21 });

export function duration(ms) {
  const units = [
    ['d', 86_400_000],
    ['h', 3_600_000],
    ['min', 60_000],
    ['s', 1000],
  ];
  const [unit, size] = units.find(([, each]) => ms >= each) ?? [];
  return unit ? `${Number((ms / size).toFixed(1))} ${unit}` : `${Math.round(ms)} ms`;
}

export function clock(ms) {
  const date = new Date(ms);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

const TONES = {
  failed: 'bad',
  cancelled: 'warn',
  pending: 'warn',
  paused: 'info',
  running: 'info',
};

export const badge = (state, detail) =>
  h(`span.badge.${TONES[state] ?? 'plain'}`, detail ? `${state}: ${detail}` : state);
