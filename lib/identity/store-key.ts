// The key under which a call is stored: how it is written, and how it is read back. Stored records depend on every byte.
import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import { digest } from './fingerprint.js';
import { readId, type Id } from './keys.js';

/** The process of keys that come from an HTTP header. No app can name it. */
export const HEADER_PROCESS = '';

/** How a store key begins that was shortened to a hash. */
export const SHORTENED = '#';

const MAX_STORE_KEY_LENGTH = 200;
const ID_DIGEST_LENGTH = 16;

/**
 * `scope:process:key` or `tenant.scope:process:key`. The tenant and the scope are hashed, because apps scope
 * by API key. The rest is escaped, so that no two calls get one store key, and no client picks a Redis Cluster slot.
 */
export function buildStoreKey(
  { tenant, scope, key }: { tenant?: Id; scope?: Id; key: { readonly text: string } },
  process: string,
): string {
  return shorten(`${writeOwner(tenant, scope)}:${escape(process)}:${escape(key.text)}`);
}

export function writeOwner(tenant: Id | undefined, scope: Id | undefined): string {
  return (tenant ? `${idDigest(tenant.text)}.` : '') + idDigest(scope?.text);
}

/** A key below another: a mutation's field, an event's context or a step. */
export function subKeyOf(storeKey: string, kind: string, name: string): string {
  return shorten(`${storeKey}:${kind}:${escape(name)}`);
}

/** A short hash, or empty text for no id. */
export function idDigest(id: string | undefined): string {
  return id === undefined ? '' : digest(JSON.stringify(id)).slice(0, ID_DIGEST_LENGTH);
}

function shorten(storeKey: string): string {
  return storeKey.length > MAX_STORE_KEY_LENGTH ? SHORTENED + digest(storeKey) : storeKey;
}

function escape(part: string): string {
  return part.replace(/[^\w.-]/g, (unit) => `%${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

function unescape(part: string): string {
  return part.replace(/%(.{4})/g, (_, unit: string) => String.fromCharCode(parseInt(unit, 16)));
}

/** A route's default process: `POST /orders/:` for `post /orders/:id/`, so that renaming a parameter moves no keys. */
export function routeName(route: string): string {
  const [method = '', ...path] = route.trim().split(/\s+/);
  const segments = path.join(' ').split('/').filter(Boolean);
  return `${method.toUpperCase()} /${segments.join('/').replace(/(?<![\\:])([:*])[\w$]+/g, '$1')}`;
}

/** A header's key has no route in its store key. So `resolve`, which has no request, stores this as the fingerprint. */
export function fingerprintOfRoute(route: string): string {
  return digest(`imported for ${routeName(route)}`);
}

/** What can be read from a store key. One that was shortened to a hash has at most a `field`. */
export interface KeyParts {
  /** The tenant and the scope as `idDigest` gives them. */
  readonly tenant?: string;
  readonly scope?: string;
  readonly process?: string;
  readonly key?: string;
  readonly field?: string;
}

const ID = String.raw`[\w-]{${ID_DIGEST_LENGTH}}`;
const CHARACTER = String.raw`(?:[\w.-]|%[\da-f]{4})`;
const SUFFIX = `(?::field:(${CHARACTER}+)|(?::for:${ID})+)?`;
const WHOLE_KEY = new RegExp(`^(?:(${ID})\\.)?(${ID})?:(${CHARACTER}*):(${CHARACTER}+)${SUFFIX}$`);
const SHORTENED_KEY = new RegExp(`^#[\\w-]{43}${SUFFIX}$`);

/** Undefined for a step's key, and for text that is no store key. */
export function parseStoreKey(storeKey: string): KeyParts | undefined {
  const fieldOf = (field?: string): KeyParts => (field ? { field: unescape(field) } : {});
  const shortened = SHORTENED_KEY.exec(storeKey);
  if (shortened) return fieldOf(shortened[1]);
  const [, tenant = '', scope = '', process = '', key, field] = WHOLE_KEY.exec(storeKey) ?? [];
  if (key === undefined) return undefined;
  return { tenant, scope, process: unescape(process), key: unescape(key), ...fieldOf(field) };
}

/** Whether nothing but a hash is left of it. It may then be a call's key, a step's or a slot's. */
export function isBareHash(storeKey: string): boolean {
  return storeKey.startsWith(SHORTENED) && !storeKey.includes(':');
}

/** What a key of the store holds, and for which call. */
export interface KeyPlace {
  readonly kind: 'call' | 'step' | 'slot';
  /** The store key of the call. */
  readonly callKey: string;
  readonly parts: KeyParts;
}

/** Undefined for text that is no store key. `context` is that of the key's record, and tells where a bare hash belongs. */
export function placeOf(storeKey: string, context = ''): KeyPlace | undefined {
  const path = readEntry(context, PARENT_ENTRY) ?? storeKey;
  const own = parseStoreKey(path);
  if (own) return { kind: 'call', callKey: path, parts: own };
  const [, callKey = '', kind] = /^(.+):(step|slot):[^:]*$/.exec(path) ?? [];
  const parts = parseStoreKey(callKey);
  return parts && { kind: kind as KeyPlace['kind'], callKey, parts };
}

/** The tenant and the scope of a shortened key, if its record has them. */
export function findOwner(context = ''): KeyParts | undefined {
  const owner = readEntry(context, OWNER_ENTRY);
  return owner === undefined ? undefined : parseStoreKey(`${owner}::key`);
}

/** The letters of context entries that are compared with nothing. They keep what a shortened key has lost. */
const PARENT_ENTRY = 'k';
const OWNER_ENTRY = 'w';

/** The context to store. Under a shortened key, `list` needs a step's call, and `erase` needs the owner. */
export function storedContextOf(call: Call): string | undefined {
  const { context, storeKey, parentKey, step, owner } = call;
  const kept = context?.kept();
  if (!storeKey.startsWith(SHORTENED)) return kept;
  const entry = (letter: string, text: string): string =>
    letter + Buffer.from(text).toString('base64url');
  const path =
    parentKey && isBareHash(storeKey) && `${parentKey}:${step === undefined ? 'slot' : 'step'}:`;
  const lost = [path && entry(PARENT_ENTRY, path), owner && entry(OWNER_ENTRY, owner())];
  return [kept, ...lost].filter(Boolean).join('.');
}

function readEntry(context: string, letter: string): string | undefined {
  const entry = context.split('.').find((each) => each.startsWith(letter));
  return entry && Buffer.from(entry.slice(1), 'base64url').toString();
}

/** A ref is the store key, with `~` for the two characters that a URL would need escaped. */
export function refOf(storeKey: string): string {
  return storeKey.replace(/[%#]/g, '~');
}

/** The reverse of `refOf`. Empty if this cannot be a ref. */
export function storeKeyOfRef(ref: unknown): string {
  const isShort = typeof ref === 'string' && ref.length <= MAX_STORE_KEY_LENGTH;
  return isShort ? ref.replace(/^~/, '#').replaceAll('~', '%') : '';
}

/** An option that is left out matches every key. */
interface FilterOptions {
  readonly tenant?: unknown;
  readonly scope?: unknown;
  readonly process?: string;
  readonly from?: string;
}

export interface KeyFilter {
  /** How each matching store key begins. */
  readonly prefix: string;
  /** A shortened key shows no parts, so it matches only a filter that asks for none. */
  matches(parts: KeyParts): boolean;
}

export function createKeyFilter(options: FilterOptions): KeyFilter {
  const tenant = readWantedId(options, 'tenant');
  const scope = readWantedId(options, 'scope');
  const process = options.from === 'header' ? HEADER_PROCESS : options.process;
  return {
    prefix: tenant ? `${tenant}.` : '',
    matches: (parts) =>
      (tenant ?? parts.tenant) === parts.tenant &&
      (scope ?? parts.scope) === parts.scope &&
      (process ?? parts.process) === parts.process,
  };
}

function readWantedId(options: FilterOptions, option: 'tenant' | 'scope'): string | undefined {
  if (!(option in options)) return undefined;
  const id = options[option];
  if (id === false) return idDigest(undefined);
  const text = readId(id)?.text;
  if (text !== undefined) return idDigest(text);
  // `scope: user.id` for a user with no id must not match everybody's keys.
  throw misuse(
    `The ${option} is undefined or empty, or is no id. Give an id, or false for the keys that have no ${option}, or leave it out.`,
  );
}
