/**
 * What the sidecar would keep of a run, and so all that may go to disk. It follows
 * contract/policy.py, and also leaves out what the sidecar's decoder would ignore or refuse.
 *
 * Each function here gives the value itself if all of it may be kept, a copy if some may, and
 * undefined if none may. So the usual run is only checked, and none is ever altered.
 */

import { isCode } from './content.js';
import {
  ANNOTATION_METADATA,
  ANY_SPAN_METADATA,
  type Field,
  type Form,
  FREE_TEXT,
  FREE_TEXT_BY_ANNOTATION,
  MAX_ITEMS,
  MAX_NAME_CHARS,
  RECORDS,
  type RecordName,
  RUN_METADATA,
  SPAN_METADATA,
  STATUSES,
  type Table,
} from './contract.js';
import { asJson, isNested, isObject, type JsonObject, mapIfChanged } from './json.js';
import { masked } from './masking.js';

/** What the sidecar keeps beyond metadata. */
export interface PolicyTerms {
  content: readonly string[];
  attributes: readonly string[];
}

/** For each key of an attribute that may be kept, the form that its value must have. */
type Gate = Map<string, Form | 'any'>;

const NUMBER_AS_TEXT = /^-?\d{1,20}(?:\.\d{1,20})?$/;
const TIME = /^\d[\d:.+\-TtZz ]{0,39}$/;
const FIELDS = mapValues(RECORDS, (fields) => new Map(Object.entries(fields)));

export class Policy {
  readonly #content: ReadonlySet<unknown>;
  readonly #runGate: Gate;
  readonly #spanGates: Map<unknown, Gate>;
  readonly #otherSpanGate: Gate;
  readonly #annotationGates: Map<unknown, Gate>;
  readonly #otherAnnotationGate: Gate;

  constructor(terms: PolicyTerms) {
    this.#content = new Set(terms.content);
    this.#runGate = newGate(terms, RUN_METADATA);
    this.#spanGates = mapValues(SPAN_METADATA, (known) => newGate(terms, known));
    this.#otherSpanGate = newGate(terms, ANY_SPAN_METADATA);
    this.#annotationGates = mapValues(ANNOTATION_METADATA, (known, name) =>
      newGate(terms, known, FREE_TEXT_BY_ANNOTATION[name]),
    );
    this.#otherAnnotationGate = newGate(terms, {});
  }

  /** Attributes and content that are left out are counted in `withheld`, as the sidecar would. */
  screen(run: unknown): unknown {
    return this.#screenRecord(run, 'RunTrace');
  }

  #screenRecord(given: unknown, name: RecordName): unknown {
    const record = asJson(given);
    if (!isObject(record)) return undefined;
    const fields = FIELDS.get(name) as Map<string, Field>;
    let copy: JsonObject | undefined;
    let withheld = 0;
    for (const key in record) {
      const value = record[key];
      const field = fields.get(key);
      if (isPlainly(field, value)) continue;
      if (field ? value === null : isRedundant(record, key)) continue;
      const kept = field && this.#screenField(asJson(value), field, record, name);
      if (kept === value) continue;
      copy ??= { ...record };
      copy[key] = kept;
      if (field && (key === 'attributes' || key === 'content')) {
        withheld += countPresent(asJson(value)) - countPresent(kept);
      }
    }
    if (copy && withheld) copy.withheld = (Number(copy.withheld) || 0) + withheld;
    return copy ?? record;
  }

  #screenField(value: unknown, field: Field, owner: JsonObject, ownerName: RecordName): unknown {
    if (field === 'attributes') return screenAttributes(value, this.#gateOf(owner, ownerName));
    if (typeof field === 'string') return screenLeaf(value, field);
    if ('one' in field) return this.#screenRecord(value, field.one);
    if (!Array.isArray(value)) return undefined;
    if (!value.length) return value;
    const items = field.many === 'Content' ? this.#allowedContent(value) : value;
    return mapIfChanged(items, (item) => this.#screenRecord(item, field.many));
  }

  #allowedContent(pieces: unknown[]): unknown[] {
    const allowed = pieces.filter((piece) => isObject(piece) && this.#content.has(piece.kind));
    return allowed.length === pieces.length ? pieces : allowed;
  }

  #gateOf(record: JsonObject, name: RecordName): Gate {
    if (name === 'RunTrace') return this.#runGate;
    if (name === 'SpanRecord') return this.#spanGates.get(record.kind) ?? this.#otherSpanGate;
    return this.#annotationGates.get(record.name) ?? this.#otherAnnotationGate;
  }
}

function newGate(terms: PolicyTerms, known: Table<Form>, freeText = FREE_TEXT): Gate {
  const gate: Gate = new Map(Object.entries(known));
  for (const key of terms.attributes) {
    // Free text is content, so allowing its key does not let it through.
    if (!gate.has(key) && !Object.hasOwn(freeText, key)) gate.set(key, 'any');
  }
  for (const [key, kind] of Object.entries(freeText)) {
    if (terms.content.includes(kind)) gate.set(key, 'any');
  }
  return gate;
}

/** A quick check for most fields of most records. */
function isPlainly(field: Field | undefined, value: unknown): boolean {
  if (typeof value === 'string')
    return field === 'string' || (field === 'time' && TIME.test(value));
  return typeof value === 'number' ? field === 'number' : value === undefined;
}

/** Fevex writes these on every trace. They tell nothing new, and to omit them would take a copy. */
function isRedundant(record: JsonObject, key: string): boolean {
  if (key === 'durationMs') return typeof record.durationMs === 'number';
  if (key === 'traceId')
    return typeof record.traceId === 'string' && record.traceId === record.runId;
  return key === 'schemaVersion' && record.schemaVersion === '1';
}

function screenLeaf(value: unknown, field: Field & string): unknown {
  switch (field) {
    case 'time':
      return keepIf(typeof value === 'string' ? TIME.test(value) : isNumeric(value), value);
    case 'status':
      return keepIf(STATUSES.includes(value as string), value);
    case 'number':
      return keepIf(isNumeric(value), value);
    case 'tags':
      return isObject(value) ? screenValues(value, undefined) : undefined;
    case 'any':
      return masked(value);
    default:
      return keepIf(typeof value === field, value);
  }
}

function screenAttributes(attributes: unknown, gate: Gate): unknown {
  if (!isObject(attributes)) return undefined;
  return screenValues(attributes, gate);
}

/** Tags have no gate: any key may hold any plain value. */
function screenValues(object: JsonObject, gate: Gate | undefined) {
  let copy: JsonObject | undefined;
  for (const key in object) {
    const value = object[key];
    const kept = gate ? inForm(asJson(value), gate.get(key)) : asTag(asJson(value));
    if (Object.is(kept, value)) continue;
    copy ??= { ...object };
    copy[key] = kept;
  }
  return copy ?? object;
}

function inForm(value: unknown, form: Form | 'any' | undefined): unknown {
  switch (form) {
    case 'label':
    case 'id':
    case 'implied':
      return typeof value === 'string' ? shortened(value) : undefined;
    case 'count':
    case 'number': {
      const isNumber = isNumeric(value) || typeof value === 'boolean';
      return keepIf(isNumber && (form === 'number' || isCount(Number(value))), value);
    }
    case 'code':
      return keepIf(isCode(value), value);
    case 'codes':
      return keepIf(
        Array.isArray(value) && value.length <= MAX_ITEMS && value.every(isCode),
        value,
      );
    case 'flag':
      return keepIf(typeof value === 'boolean', value);
    case 'paths':
      return Array.isArray(value) && value.every(Array.isArray) ? maskPaths(value) : undefined;
    case 'any':
      return masked(value);
    case undefined:
      return undefined;
  }
}

/** nom's issue paths. An object's keys may be data, so only identifier-like ones pass. */
export function maskPaths(paths: readonly (readonly unknown[])[]): unknown[][] {
  const isPlain = (key: unknown) =>
    Number.isInteger(key) || (typeof key === 'string' && /^[A-Za-z_]\w*$/.test(key));
  return paths.slice(0, MAX_ITEMS).map((path) => path.map((key) => (isPlain(key) ? key : '*')));
}

/** The limit is in code points, and each takes at most two of a string's units. */
export function shortened(text: string): string {
  if (text.length <= MAX_NAME_CHARS) return text;
  return [...text.slice(0, 2 * MAX_NAME_CHARS)].slice(0, MAX_NAME_CHARS).join('');
}

/** What JSON writes as null, or not at all, is absent, and so is never withheld. */
function countPresent(values: unknown): number {
  if (!isNested(values)) return 0;
  const isPresent = (value: unknown) =>
    typeof value === 'number'
      ? Number.isFinite(value)
      : value !== null && !['undefined', 'function', 'symbol'].includes(typeof value);
  return Object.values(values).filter(isPresent).length;
}

const keepIf = (condition: boolean, value: unknown) => (condition ? value : undefined);
const asTag = (value: unknown) => keepIf(!isNested(value), value);
const isCount = (value: number) => Number.isInteger(value) && value >= 0 && value <= 2 ** 53;
const isNumeric = (value: unknown) =>
  typeof value === 'number' || (typeof value === 'string' && NUMBER_AS_TEXT.test(value));

function mapValues<From, To>(table: Table<From>, change: (value: From, key: string) => To) {
  return new Map(Object.entries(table).map(([key, value]) => [key, change(value, key)]));
}
