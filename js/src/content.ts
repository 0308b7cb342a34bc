/** The plugin's content gate. It copies only what it changes, and never alters the host's trace. */

import { CODE, CONTENT_KINDS, FREE_TEXT, FREE_TEXT_BY_ANNOTATION, type Table } from './contract.js';
import { mapIfChanged } from './json.js';
import type { Annotation, Attributes, Described, Options, RunTrace } from './types.js';

export const isCode = (value: unknown) => typeof value === 'string' && CODE.test(value);

export type ContentGate = (trace: RunTrace) => RunTrace;

interface FreeText {
  key: string;
  kind: string;
}

export function contentGate(option: Options['content']): ContentGate {
  const chosen = option === true ? ['all'] : [option || []].flat();
  const unknown = chosen.find((kind) => kind !== 'all' && !CONTENT_KINDS.includes(kind));
  if (unknown) {
    throw new RangeError(`unknown content kind ${unknown}; choose from all, ${CONTENT_KINDS}`);
  }
  const allowed = new Set(chosen.includes('all') ? CONTENT_KINDS : chosen);

  const barredOf = (kinds: Table<string>): FreeText[] =>
    Object.entries(kinds)
      .map(([key, kind]) => ({ key, kind }))
      .filter(({ kind }) => !allowed.has(kind));
  const barredAnywhere = barredOf(FREE_TEXT);
  const barredByAnnotation = new Map(
    Object.entries(FREE_TEXT_BY_ANNOTATION).map(([name, kinds]) => [name, barredOf(kinds)]),
  );

  function cleanAnnotation(note: Annotation): Annotation {
    const attributes = without(
      barredByAnnotation.get(note.name) ?? barredAnywhere,
      note.attributes,
    );
    return attributes === note.attributes ? note : { ...note, attributes };
  }

  function clean<T extends Described>(item: T): T {
    const attributes = without(barredAnywhere, item.attributes);
    const annotations = item.annotations && mapIfChanged(item.annotations, cleanAnnotation);
    if (!item.content && attributes === item.attributes && annotations === item.annotations) {
      return item;
    }
    const content = item.content?.filter(({ kind }) => allowed.has(kind));
    return { ...item, attributes, annotations, content };
  }

  return (trace) => {
    const spans = trace.spans && mapIfChanged(trace.spans, clean);
    return clean(spans === trace.spans ? trace : { ...trace, spans });
  };
}

function without(barred: FreeText[], attributes: Attributes | undefined): Attributes | undefined {
  let kept = attributes;
  for (const { key, kind } of barred) {
    const value = attributes?.[key];
    if (value === undefined || (kind === 'pause.reason' && isCode(value))) continue;
    kept = { ...kept, [key]: undefined };
  }
  return kept;
}
