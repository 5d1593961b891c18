import { hash } from 'node:crypto';
import { misuse, refuse } from '../errors.js';
import { canonical, digest, type Doubts } from './fingerprint.js';
import type { HiddenState } from './hidden-state.js';

/** The process of keys that come from an HTTP header. No app can name it. */
export const HEADER_PROCESS = '';

export const MAX_STORE_KEY_LENGTH = 200;
const ID_DIGEST_LENGTH = 16;

export interface KeyRules {
  readonly keyMaxLength: number;
  readonly hashKey: boolean;
}

/** The key as it is stored and reported. What is not clearly a key is refused. */
export function keyText(key: unknown, { keyMaxLength, hashKey }: KeyRules, doubts: Doubts): string {
  const isObject = typeof key === 'object' && key !== null;
  if (isObject && !hashKey) {
    throw refuse.keyInvalid('is an object. Use text or a number, or set hashKey');
  }
  const text = isObject ? objectText(key, doubts) : scalarText(key);
  if (!text) throw refuse.keyInvalid('is empty');
  if (!isObject && keyMaxLength > 0 && text.length > keyMaxLength) {
    throw refuse.keyInvalid(`is longer than ${keyMaxLength} characters`);
  }
  // As UTF-8, all lone surrogates are one character.
  if (hashKey && /\p{Surrogate}/u.test(text)) throw refuse.keyInvalid('is not well-formed text');
  return hashKey ? hash('sha256', text, 'hex') : text;
}

function scalarText(key: unknown): string {
  if (typeof key === 'string') return key;
  if (typeof key === 'bigint') return String(key);
  if (typeof key !== 'number') {
    throw refuse.keyInvalid(`must be text or a number, not ${key === null ? 'null' : typeof key}`);
  }
  // Past this limit, different ids have already been rounded to the same number.
  if (Math.abs(key) <= Number.MAX_SAFE_INTEGER) return String(key);
  throw refuse.keyInvalid('is not an exact number. Send it as text');
}

/** Undefined if the object says nothing, as `{}` and `[null]` do. */
function objectText(value: object, doubts: Doubts): string | undefined {
  const hidden: HiddenState[] = [];
  const text = canonical(value, { ...doubts, hiddenState: (found) => hidden.push(found) });
  if (/^(?:[[\]{},]|undefined|null)*$/.test(text)) return undefined;
  for (const found of hidden) doubts.hiddenState(found);
  return text;
}

/** `k1` for `k1,k1` and `k1, k1`, which is how proxies and Node join a header that was sent twice. */
export function withoutRepeats(header: string): string {
  if (!header.includes(',')) return header;
  return [', ', ','].reduce((value, joint) => {
    const text = value + joint;
    // A text turns up in its own double at the length of its shortest repeating part.
    const period = (text + text).indexOf(text, 1);
    return period > joint.length ? text.slice(0, period - joint.length) : value;
  }, header);
}

/** A scope or a tenant as text, or undefined if it names nobody, as `[tenant, undefined]` does. */
export function scopeText(scope: unknown, doubts: Doubts): string | undefined {
  if (isAbsent(scope) || Number.isNaN(scope)) return undefined;
  if (typeof scope === 'string') return scope;
  if (typeof scope === 'number') return canonical(scope, doubts);
  if (typeof scope === 'bigint') return String(scope);
  if (typeof scope !== 'object') throw misuse(`A scope is an id, not a ${typeof scope}.`);

  // An ObjectId and its text are one user.
  const { toJSON } = scope as { toJSON?: unknown };
  const json: unknown = typeof toJSON === 'function' ? toJSON.call(scope) : undefined;
  if (typeof json === 'string') return json;
  return Object.values(scope).some(isAbsent) ? undefined : objectText(scope, doubts);
}

/** Like `scopeText`, but undefined too for what cannot be an id, such as `true` or a function. */
export function idText(id: unknown, doubts: Doubts): string | undefined {
  const isId = id !== true && typeof id !== 'function' && typeof id !== 'symbol';
  return isId ? scopeText(id, doubts) : undefined;
}

function isAbsent(value: unknown): value is undefined | null | false | '' {
  return value === undefined || value === null || value === false || value === '';
}

/** Whose key it is. */
export interface Owner {
  readonly tenant?: string;
  readonly scope?: string;
}

/**
 * `scope:process:key` or `tenant.scope:process:key`, then any further parts. The tenant and the scope are
 * hashed, because apps scope by API key. The other parts are escaped, so no two lists of parts meet and no
 * client picks a Cluster slot.
 */
export function storeKeyOf({ tenant, scope }: Owner, process: string, key: string): string {
  const owner = tenant === undefined ? idDigest(scope) : `${idDigest(tenant)}.${idDigest(scope)}`;
  return bounded(`${owner}:${escape(process)}:${escape(key)}`);
}

export function idDigest(id: string | undefined): string {
  return id === undefined ? '' : digest(JSON.stringify(id)).slice(0, ID_DIGEST_LENGTH);
}

/** A key below another: a mutation's field or a step. */
export function subKeyOf(storeKey: string, kind: string, name: string): string {
  return bounded(`${storeKey}:${kind}:${escape(name)}`);
}

function escape(part: string): string {
  if (/^[\w.-]*$/.test(part)) return part;
  return part.replace(/[^\w.-]/g, (unit) => `%${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

function unescape(part: string): string {
  return part.replace(/%(.{4})/g, (_, unit: string) => String.fromCharCode(parseInt(unit, 16)));
}

/** What a store key says of itself. One that was shortened to a hash says nothing. */
export interface KeyParts {
  /** The tenant and the scope as `idDigest` gives them. */
  readonly tenant?: string;
  readonly scope?: string;
  readonly process?: string;
  readonly key?: string;
  readonly field?: string;
}

const ID = String.raw`[\w-]{${ID_DIGEST_LENGTH}}`;
const PART = String.raw`(?:[\w.-]|%[\da-f]{4})`;
const WHOLE_KEY = new RegExp(
  String.raw`^(?:(${ID})\.)?(${ID})?:(${PART}*):(${PART}+)(?::field:(${PART}+))?$`,
);
const SHORTENED_KEY = new RegExp(String.raw`^#[\w-]{43}(?::field:(${PART}+))?$`);

/** Undefined for a step's key, and for text that is no store key. */
export function partsOf(storeKey: string): KeyParts | undefined {
  const fieldOf = (field?: string): KeyParts => (field ? { field: unescape(field) } : {});
  const shortened = SHORTENED_KEY.exec(storeKey);
  if (shortened) return fieldOf(shortened[1]);
  const [, tenant = '', scope = '', process = '', key, field] = WHOLE_KEY.exec(storeKey) ?? [];
  if (key === undefined) return undefined;
  return { tenant, scope, process: unescape(process), key: unescape(key), ...fieldOf(field) };
}

function bounded(storeKey: string): string {
  return storeKey.length > MAX_STORE_KEY_LENGTH ? `#${digest(storeKey)}` : storeKey;
}
