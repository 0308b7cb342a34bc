/** For looking at a host's values as JSON will write them, without altering them. */

export type JsonObject = Record<string, unknown>;

export const isNested = (value: unknown): value is object =>
  typeof value === 'object' && value !== null;
export const isObject = (value: unknown): value is JsonObject =>
  isNested(value) && !Array.isArray(value);

/** What `JSON.stringify` would write in its place, such as the text of a Date. */
export function asJson(value: unknown): unknown {
  return isObject(value) && typeof value.toJSON === 'function' ? value.toJSON() : value;
}

/** Like `map`, but gives the list itself if every item stays as it is. */
export function mapIfChanged<T>(items: readonly T[], change: (item: T) => T): readonly T[] {
  let copy: T[] | undefined;
  for (let index = 0; index < items.length; index++) {
    const item = items[index] as T;
    const changed = change(item);
    if (changed === item) continue;
    copy ??= [...items];
    copy[index] = changed;
  }
  return copy ?? items;
}
