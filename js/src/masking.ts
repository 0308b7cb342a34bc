/** Masks keys and tokens in content, as contract/masking.py does, before it goes to disk. */

import { KEYS, MASK, SECRET_NAME } from './contract.js';
import { asJson, isObject, mapIfChanged } from './json.js';

/** The words before a secret stay. A group that did not match gives no text. */
const maskText = (text: string) => text.replace(KEYS, `$<scheme>$<header>$<name>${MASK}`);

/** The value itself if it holds no secret, or else a copy. */
export function masked(given: unknown): unknown {
  const value = asJson(given);
  if (typeof value === 'string') return maskText(value);
  if (Array.isArray(value)) return mapIfChanged(value, masked);
  if (!isObject(value)) return value;
  const entries = Object.entries(value);
  const kept = mapIfChanged(entries, maskEntry);
  return kept === entries ? value : Object.fromEntries(kept);
}

function maskEntry(entry: [string, unknown]): [string, unknown] {
  const [key, item] = entry;
  const keptKey = maskText(key);
  const keptItem = typeof item === 'string' && SECRET_NAME.test(key) ? MASK : masked(item);
  return keptKey === key && keptItem === item ? entry : [keptKey, keptItem];
}
