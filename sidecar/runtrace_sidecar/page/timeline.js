// Maps times to positions, with long stretches in which nothing happens cut short.

const MIN_BREAK_MS = 30_000;
const BREAK_SHARE = 0.1;

export function timeline(spans) {
  const moments = spans.flatMap((s) => [
    s.startedAt,
    s.endedAt,
    ...(s.events ?? []).map((e) => e.time),
  ]);
  const times = [...new Set(moments)].sort((a, b) => a - b);
  const gaps = times.slice(1).map((time, index) => time - times[index]);

  // A gap is a break if it dwarfs all the shorter ones together.
  let busy = 0;
  let shortestBreak = Number.POSITIVE_INFINITY;
  for (const gap of gaps.toSorted((a, b) => a - b)) {
    if (busy && gap > MIN_BREAK_MS && gap > 5 * busy) {
      shortestBreak = gap;
      break;
    }
    busy += gap;
  }

  const offsets = new Map([[times[0], 0]]);
  let width = 0;
  gaps.forEach((gap, index) => {
    width += gap >= shortestBreak ? busy * BREAK_SHARE : gap;
    offsets.set(times[index + 1], width);
  });
  const percent = (time) => (100 * offsets.get(time)) / (width || 1);
  const breaks = gaps.flatMap((gap, index) =>
    gap >= shortestBreak ? [{ start: times[index], end: times[index + 1] }] : [],
  );
  return { percent, breaks, start: times[0], end: times.at(-1) };
}
