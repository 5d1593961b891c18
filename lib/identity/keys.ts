// Checks the keys, scopes and tenants that clients and apps give, and turns them into text.
import { hash } from 'node:crypto';
import { misuse, refuse } from '../errors.js';
import { canonical } from './fingerprint.js';

export interface KeyRules {
  readonly keyMaxLength: number;
  readonly hashKey: boolean;
}

export interface Key {
  /** As it is stored and reported. */
  readonly text: string;
  /** It has a random UUID in it, so no two callers send it by accident. */
  readonly isRandom: boolean;
}

const RANDOM_UUID = /[\da-f]{8}-[\da-f]{4}-[47][\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}/i;
/** What a program writes where an id is missing. All such calls would share one key. */
const MISSING_ID =
  /^(?:null|NaN|0{8}(?:-0{4}){3}-0{12})$|(?<![a-zA-Z\d])undefined(?![a-zA-Z\d])|\[object Object\]/;

/** Whether this stands where a key should be, but names nothing, as `stop:undefined` and `['stop', null]` do. */
export function isMissingKey(key: unknown): boolean {
  if (Array.isArray(key)) {
    return [...(key as unknown[])].some((part) => part === '' || isMissingKey(part));
  }
  if (typeof key === 'string') return MISSING_ID.test(key);
  return key === undefined || key === null || Number.isNaN(key);
}

/** Refuses what is not clearly a key. A key that is too long is refused too, or hashed if it `mayBeShortened`. */
export function readKey(key: unknown, rules: KeyRules, mayBeShortened = false): Key {
  const { keyMaxLength, hashKey } = rules;
  if (isMissingKey(key)) {
    throw refuse.keyInvalid(
      'lacks its id, and has undefined, null or the like in its place. Check the code that builds it',
    );
  }
  const isHashedObject = hashKey && typeof key === 'object';
  const text = isHashedObject ? objectText(key as object, refuseInexactKey) : plainText(key);
  if (!text) throw refuse.keyInvalid('is empty');
  const isTooLong = !isHashedObject && keyMaxLength > 0 && text.length > keyMaxLength;
  if (isTooLong && !mayBeShortened) {
    throw refuse.keyInvalid(`is longer than ${keyMaxLength} characters`);
  }
  const isRandom = RANDOM_UUID.test(text);
  if (!hashKey && !isTooLong) return { text, isRandom };
  // UTF-8 writes every lone surrogate alike, so different keys would get one hash.
  if (/\p{Surrogate}/u.test(text)) {
    throw refuse.keyInvalid(
      'is not well-formed text, since it was cut in the middle of a character',
    );
  }
  return { text: hash('sha256', text, 'hex'), isRandom };
}

function plainText(key: unknown): string {
  if (!Array.isArray(key)) return scalarText(key);
  return key.length > 0 ? JSON.stringify(key.map(scalarText)) : '';
}

function scalarText(key: unknown): string {
  if (typeof key === 'string') return key;
  if (typeof key === 'object') {
    throw refuse.keyInvalid('is an object. Use text, a number or a list of those, or set hashKey');
  }
  if (typeof key !== 'number' && typeof key !== 'bigint') {
    throw refuse.keyInvalid(`must be text or a number, not ${typeof key}`);
  }
  // Past this limit, different ids have already been rounded to the same number.
  if (typeof key === 'number' && Math.abs(key) > Number.MAX_SAFE_INTEGER) refuseInexactKey();
  return String(key);
}

function refuseInexactKey(): never {
  throw refuse.keyInvalid('is not an exact number. Send it as text');
}

function refuseInexactId(): never {
  throw misuse(
    'A scope or a tenant holds an integer past 2^53, which may have been rounded to the id of another. Keep such ids as text.',
  );
}

/** Undefined if the object says nothing, as `{}` and `[null]` do. */
function objectText(value: object, onUnsafeInteger: () => never): string | undefined {
  const text = canonical(value, onUnsafeInteger);
  return /^(?:[[\]{},]|undefined|null)*$/.test(text) ? undefined : text;
}

/** `k1` for `k1,k1` and `k1, k1`, which is how proxies and Node join a header that was sent twice. */
export function withoutRepeats(header: string): string {
  if (!header.includes(',')) return header;
  return [', ', ','].reduce((value, separator) => {
    const text = value + separator;
    // 'abab' is next found in 'abababab' at 2, which is the length of its shortest repeating part.
    const period = (text + text).indexOf(text, 1);
    return period > separator.length ? text.slice(0, period - separator.length) : value;
  }, header);
}

/** A scope or a tenant. */
export interface Id {
  readonly text: string;
  /** False if the text was made from a list or an object. */
  readonly isText: boolean;
}

/** Undefined if it names nobody, as `[tenant, undefined]` does. */
export function readScope(scope: unknown): Id | undefined {
  if (isAbsent(scope) || Number.isNaN(scope)) return undefined;
  if (typeof scope === 'number') return { text: canonical(scope, refuseInexactId), isText: true };
  if (typeof scope === 'string' || typeof scope === 'bigint') {
    return { text: String(scope), isText: true };
  }
  if (typeof scope !== 'object') {
    throw misuse(
      `A scope is an id, not a ${typeof scope}. Give the caller's id as text or a number.`,
    );
  }
  // An ObjectId and its text are one user.
  const { toJSON } = scope as { toJSON?: unknown };
  const json: unknown = typeof toJSON === 'function' ? toJSON.call(scope) : undefined;
  if (typeof json === 'string') return { text: json, isText: true };
  const text = Object.values(scope).some(isAbsent) ? undefined : objectText(scope, refuseInexactId);
  return text === undefined ? undefined : { text, isText: false };
}

/** Whether there is no scope, or one such as `acme:undefined` that many callers may share. Then more of the context is compared. */
export function namesNobody(scope: Id | undefined): boolean {
  return isMissingKey(scope?.text);
}

/** Like `readScope`, but undefined too for what cannot be an id, such as `true` or a function. */
export function readId(id: unknown): Id | undefined {
  const isId = id !== true && typeof id !== 'function' && typeof id !== 'symbol';
  return isId ? readScope(id) : undefined;
}

function isAbsent(value: unknown): value is undefined | null | false | '' {
  return value === undefined || value === null || value === false || value === '';
}
