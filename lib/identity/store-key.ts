import { digest } from './fingerprint.js';
import { readId, type Id } from './keys.js';
import { misuse } from '../errors.js';

/** The process of keys that come from an HTTP header. No app can name it. */
export const HEADER_PROCESS = '';

export const MAX_STORE_KEY_LENGTH = 200;
const ID_DIGEST_LENGTH = 16;

/** Whose key it is. */
export interface Owner {
  readonly tenant?: Id;
  readonly scope?: Id;
}

/**
 * `scope:process:key` or `tenant.scope:process:key`, then any further parts. The tenant and the scope are
 * hashed, because apps scope by API key. The other parts are escaped, so no two lists of parts meet and no
 * client picks a Cluster slot.
 */
export function storeKeyOf({ tenant, scope }: Owner, process: string, key: string): string {
  const owner = (tenant ? `${idDigest(tenant.text)}.` : '') + idDigest(scope?.text);
  return bounded(`${owner}:${escape(process)}:${escape(key)}`);
}

export function idDigest(id: string | undefined): string {
  return id === undefined ? '' : digest(JSON.stringify(id)).slice(0, ID_DIGEST_LENGTH);
}

/** A key below another: a mutation's field, an event's context or a step. */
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
  String.raw`^(?:(${ID})\.)?(${ID})?:(${PART}*):(${PART}+)(?::field:(${PART}+)|(?::for:${ID})+)?$`,
);
const SHORTENED_KEY = new RegExp(String.raw`^#[\w-]{43}(?::field:(${PART}+)|(?::for:${ID})+)?$`);

/** Undefined for a step's key, and for text that is no store key. */
export function parseStoreKey(storeKey: string): KeyParts | undefined {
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

/** The store key, with `~` for the two characters that a URL would need escaped. */
export function refOf(storeKey: string): string {
  return storeKey.replace(/[%#]/g, '~');
}

export function storeKeyIn(ref: unknown): string {
  const isShort = typeof ref === 'string' && ref.length <= MAX_STORE_KEY_LENGTH;
  return isShort ? ref.replace(/^~/, '#').replaceAll('~', '%') : '';
}

interface Wanted {
  readonly tenant?: unknown;
  readonly scope?: unknown;
  readonly process?: string;
  readonly from?: string;
}

export interface KeyFilter {
  /** How each matching store key begins. */
  readonly prefix: string;
  /** A shortened key shows no parts, so it matches only where nothing is asked of it. */
  matches(parts: KeyParts): boolean;
}

/** What is left out of `wanted` matches everything. */
export function createKeyFilter(wanted: Wanted): KeyFilter {
  const tenant = digestOf(wanted, 'tenant');
  const scope = digestOf(wanted, 'scope');
  const process = wanted.from === 'header' ? HEADER_PROCESS : wanted.process;
  return {
    prefix: tenant ? `${tenant}.` : '',
    matches: (parts) =>
      (tenant ?? parts.tenant) === parts.tenant &&
      (scope ?? parts.scope) === parts.scope &&
      (process ?? parts.process) === parts.process,
  };
}

function digestOf(wanted: Wanted, option: 'tenant' | 'scope'): string | undefined {
  if (!(option in wanted)) return undefined;
  const id = wanted[option];
  if (id === false) return idDigest(undefined);
  const text = readId(id)?.text;
  // A missing id must not open everybody's keys.
  if (text !== undefined) return idDigest(text);
  throw misuse(
    `The ${option} is undefined or empty, or is no id. Give an id, or false for the keys that have no ${option}, or leave it out.`,
  );
}

/** `POST /orders/:` for `post /orders/:id/`, so that renaming a parameter changes nothing. */
export function routeName(route: string): string {
  const [method = '', ...path] = route.trim().split(/\s+/);
  const segments = path.join(' ').split('/').filter(Boolean);
  return `${method.toUpperCase()} /${segments.join('/').replace(/(?<![\\:])([:*])[\w$]+/g, '$1')}`;
}

/** What an imported key has in the place of a request's fingerprint. */
export function fingerprintOfRoute(route: string): string {
  return digest(`imported for ${routeName(route)}`);
}
