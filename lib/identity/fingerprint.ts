// Writes any value as canonical JSON, and hashes it. Stored fingerprints depend on every byte.
import { hash } from 'node:crypto';
import { types } from 'node:util';
import { misuse, refuse } from '../errors.js';

const MAX_DEPTH = 200;
const MAX_WRITTEN_HOLES = 100_000;

/** Is told of a number so large that a parser may have rounded it. */
type OnUnsafeInteger = (value: number) => void;

export function digest(data: string | Uint8Array): string {
  return hash('sha256', data, 'base64url');
}

/** A hash of the parts, each as canonical JSON on a line of its own. */
export function fingerprintOf(parts: readonly unknown[]): string {
  return digest(parts.map((part) => canonical(part)).join('\n'));
}

/** JSON with sorted properties, extended so that values which JSON would confuse stay apart. */
export function canonical(value: unknown, onUnsafeInteger?: OnUnsafeInteger): string {
  return valueText(value, { onUnsafeInteger, holesLeft: MAX_WRITTEN_HOLES }, 0);
}

export function checkDepth(depth: number): void {
  if (depth > MAX_DEPTH) {
    throw refuse.tooLarge(`is nested deeper than ${MAX_DEPTH} levels, or has a cycle`);
  }
}

/** The state of one call of `canonical`. */
interface Walk {
  readonly onUnsafeInteger?: OnUnsafeInteger;
  /** How many more holes of sparse arrays may be written one by one. */
  holesLeft: number;
}

function valueText(value: unknown, walk: Walk, depth: number): string {
  switch (typeof value) {
    case 'string':
      return JSON.stringify(value);
    case 'bigint':
      return `${value}n`;
    case 'object':
      return value === null ? 'null' : objectText(value, walk, depth + 1);
    case 'number':
      if (Math.abs(value) > Number.MAX_SAFE_INTEGER) walk.onUnsafeInteger?.(value);
      return String(value);
    case 'boolean':
    case 'undefined':
      return String(value);
    default:
      throw incomparable(typeof value);
  }
}

function objectText(value: object, walk: Walk, depth: number): string {
  checkDepth(depth);
  if (Array.isArray(value)) {
    // `includes` stops at the first hole, and `map` would visit them all.
    return value.includes(undefined)
      ? sparseText(new SparseArray(value.length, membersOf(value), ''), walk, depth)
      : `[${value.map((item) => valueText(item, walk, depth)).join()}]`;
  }
  if (value instanceof SparseArray) return sparseText(value, walk, depth);
  if (ArrayBuffer.isView(value)) {
    return `Bytes(${digest(new Uint8Array(value.buffer, value.byteOffset, value.byteLength))})`;
  }

  const fields = value as Record<string, unknown>;
  if (typeof fields.toJSON === 'function') {
    return valueText((value as { toJSON(): unknown }).toJSON(), walk, depth);
  }
  if (typeof fields.then === 'function') throw incomparable('promise');

  let text = '';
  const names = Object.keys(fields).sort();
  for (const name of names) {
    if (fields[name] === undefined) continue;
    text += `${text && ','}${JSON.stringify(name)}:${valueText(fields[name], walk, depth)}`;
  }
  if (text && isPlainObject(value)) return `{${text}}`;

  if (types.isMap(value) || types.isSet(value)) {
    const members = Array.from(value as Iterable<unknown>, (member) =>
      valueText(member, walk, depth),
    );
    return `${types.isMap(value) ? 'Map' : 'Set'}(${members.sort().join()})${text && `{${text}}`}`;
  }
  // A RegExp, a Blob and their like show no fields, so that any two would compare equal.
  const kind = Object.prototype.toString.call(value).slice('[object '.length, -1);
  if (names.length === 0 && kind !== 'Object') throw incomparable(kind);
  if (hasHiddenState(value)) {
    throw misuse(
      `A key, a scope or a fingerprint holds an instance of ${value.constructor?.name || 'an unnamed class'}, whose hidden state ` +
        'cannot be compared. Give the class a toJSON(), or have that option pick its value out as text.',
    );
  }
  return `{${text}}`;
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  // Not a comparison with Object.prototype, which differs between realms such as Jest's.
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

function incomparable(kind: string): Error {
  return misuse(
    `A ${kind} cannot be part of a key, a scope or a fingerprint. ` +
      'Give that option a function that returns plain data, with every promise in it awaited.',
  );
}

type Member = readonly [index: number, value: unknown];

/** A whole number as JavaScript writes it. */
const INDEX = /^(?:0|[1-9]\d*|\d(?:\.\d+)?e\+\d+|Infinity)$/;

/** An array as its length and its members. A form field as short as `qty[30000000]` gives one whose holes are too many to visit. */
export class SparseArray {
  constructor(
    readonly length: number,
    readonly members: readonly Member[],
    /** What is written for a hole. Stored fingerprints have `undefined` in a form, and nothing elsewhere. */
    readonly hole: '' | 'undefined',
  ) {}
}

/** The members in order. An index that is too large for an array counts too, although the length ignores it. */
export function membersOf(array: readonly unknown[]): Member[] {
  return Object.entries(array)
    .filter(([name]) => INDEX.test(name))
    .map(([name, value]): Member => [Number(name), value])
    .sort(([a], [b]) => a - b);
}

/**
 * Holes are written one by one, up to `MAX_WRITTEN_HOLES` in the whole value and one more for each member.
 * A gap that would pass that is written as `<its length>`.
 */
function sparseText({ length, members, hole }: SparseArray, walk: Walk, depth: number): string {
  walk.holesLeft += members.length;
  const pieces: string[] = [];
  let next = 0;
  const skipTo = (index: number): void => {
    if (index > next) pieces.push(gapText(index - next, hole, walk));
    next = index + 1;
  };
  for (const [index, value] of members) {
    skipTo(Math.min(index, length));
    const text = valueText(value, walk, depth);
    pieces.push(index < length ? text : `${index}:${text}`);
  }
  skipTo(length);
  // `join` would copy a long gap again at each level of nesting.
  return `[${pieces.reduce((text, piece, at) => (at === 0 ? piece : `${text},${piece}`), '')}]`;
}

function gapText(holes: number, hole: string, walk: Walk): string {
  if (holes > walk.holesLeft) return `<${holes}>`;
  walk.holesLeft -= holes;
  return hole + `,${hole}`.repeat(holes - 1);
}

/** A read of a `#private` field, as written or as TypeScript, SWC, Babel and esbuild compile it. */
const PRIVATE_READ =
  /\.#[\p{ID_Continue}$]+(?![\p{ID_Continue}$(])|class_?private_?field_?get|__privateGet/iu;

interface ClassTraits {
  readonly hasPrivateFields: boolean;
  /** Methods or getters, which may read a closure or a WeakMap. */
  readonly hasMembers: boolean;
}

const NO_TRAITS: ClassTraits = { hasPrivateFields: false, hasMembers: false };
const traitsByPrototype = new WeakMap<object, ClassTraits>();

/** Whether this object may differ from another that shows the same fields. */
function hasHiddenState(value: object): boolean {
  const { hasPrivateFields, hasMembers } = traitsOf(Object.getPrototypeOf(value) as object | null);
  const shown = Object.keys(value).length;
  return hasPrivateFields || Reflect.ownKeys(value).length > shown || (shown === 0 && hasMembers);
}

function traitsOf(prototype: object | null): ClassTraits {
  const base = prototype && (Object.getPrototypeOf(prototype) as object | null);
  if (!prototype || !base) return NO_TRAITS;
  let traits = traitsByPrototype.get(prototype);
  if (!traits) {
    const inherited = traitsOf(base);
    traits = {
      // No reflection shows a private field, but the class's source does.
      hasPrivateFields:
        inherited.hasPrivateFields ||
        (typeof prototype.constructor === 'function' &&
          PRIVATE_READ.test(Function.prototype.toString.call(prototype.constructor))),
      hasMembers:
        inherited.hasMembers || Reflect.ownKeys(prototype).some((name) => name !== 'constructor'),
    };
    traitsByPrototype.set(prototype, traits);
  }
  return traits;
}
