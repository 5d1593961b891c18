// A call's context is what else must match before it gets a stored result, besides its store key and its fingerprint.
// It is a list of entries, each of which is a letter for its kind and a short hash.
import { isIP } from 'node:net';
import type { Context } from '../engine/call.js';
import { canonical, isPlainObject } from './fingerprint.js';
import { withoutRepeats, type Id, type Key } from './keys.js';
import {
  CERTIFICATE_HASH,
  CHANGING_COOKIE,
  CHANGING_HEADER,
  IDENTITY_HEADER,
  NESTED_FIELDS,
  SWITCHED_TENANT,
  TENANT_CLAIM,
  TENANT_FIELD,
  TENANT_GETTERS,
  TENANT_HEADER,
  TOKEN_FIELD,
  TRACING_FIELD,
  TRANSPORT_HEADER,
  USER_ID_HEADER,
} from './names.js';
import { idDigest } from './store-key.js';

/** The letter under which each kind is stored, and how a refusal says that it differs. */
const KINDS = {
  tenant: { letter: 't', difference: 'another tenant' },
  host: { letter: 'h', difference: 'another host' },
  credentials: { letter: 'c', difference: 'other credentials' },
  otherHeaders: { letter: 'o', difference: 'other headers or cookies' },
  payload: { letter: 'p', difference: 'another payload' },
  pattern: { letter: 'm', difference: 'another pattern' },
  digits: { letter: 'n', difference: 'other digits in a long number' },
  idShape: { letter: 's', difference: 'another scope' },
  userId: { letter: 'u', difference: 'another user' },
  // These two refuse nothing. They only tell whether a record under a former key is this event's.
  eventHasContext: { letter: 'e', difference: undefined },
  jobId: { letter: 'j', difference: undefined },
};

export interface ContextEntry {
  readonly kind: (typeof KINDS)[keyof typeof KINDS];
  digest(): string;
  /** Whether to store it with the result. If not, it is only compared with what an earlier call stored. */
  readonly isKept: () => boolean;
}

export type HeaderList = Iterable<readonly [name: string, value: unknown]>;

/** Hashes the value at once, since the app may change it later. */
export function createEntry(
  kind: keyof typeof KINDS,
  value: unknown,
  isKept = (): boolean => true,
): ContextEntry {
  const digest = digestOf(kind, value);
  return { kind: KINDS[kind], isKept, digest: () => digest };
}

/** For an entry that is seldom stored or compared. `read` must give the same whenever it is called. */
function deferEntry(
  kind: keyof typeof KINDS,
  read: () => unknown,
  isKept: () => boolean,
): ContextEntry {
  let digest: string | undefined;
  return { kind: KINDS[kind], isKept, digest: () => (digest ??= digestOf(kind, read())) };
}

function digestOf(kind: keyof typeof KINDS, value: unknown): string {
  return KINDS[kind].letter + idDigest(canonical(value));
}

export function createContext(entries: readonly ContextEntry[]): Context | undefined {
  if (entries.length === 0) return undefined;
  // A stored entry conflicts if this call lacks it, and has another of its kind. So a kind that this
  // call cannot know, such as the host behind an IP address, is passed over.
  const conflictOf = (stored: string): ContextEntry['kind'] | undefined => {
    const ofKind = entries.filter(({ kind }) => kind.letter === stored[0]);
    return ofKind.some((entry) => entry.digest() === stored) ? undefined : ofKind[0]?.kind;
  };
  const conflicts = (kept = ''): ContextEntry['kind'][] =>
    kept
      .split('.')
      .map(conflictOf)
      .filter((kind) => kind !== undefined);
  const digestsOf = (some: readonly ContextEntry[]): string[] => some.map((each) => each.digest());
  return {
    digests: () => digestsOf(entries),
    kept: () => digestsOf(entries.filter((entry) => entry.isKept())).join('.'),
    differenceFrom: (kept) => conflicts(kept).find(({ difference }) => difference)?.difference,
    matches: (kept) => conflicts(kept).length === 0,
  };
}

const NO_TENANT = createEntry('tenant', [], () => false);
const NO_USER_ID = createEntry('userId', [], () => false);
const NO_CREDENTIALS = createEntry('credentials', []);

/**
 * The tenant headers, and the tenant ids in `holders` such as the request and its user. Each id is an entry of
 * its own, so that a retry may have one more: the first request may have created the user's organization.
 */
export function tenantEntries(key: Key, headers: HeaderList, holders: unknown[]): ContextEntry[] {
  const sent = tenantHeadersIn(headers);
  const ids = new Set<string>();
  for (const holder of holders) {
    for (const id of findTenantIds(holder, NESTED_FIELDS)) {
      if (!(key.isRandom && SWITCHED_TENANT.test(id))) ids.add(id);
    }
  }
  if (sent.length + ids.size === 0) return [NO_TENANT];
  return [sent, ...ids].map((value) => createEntry('tenant', value));
}

/** The tenant ids in any field of an event's payloads, and its tenant headers. They go into its store key. */
export function findEventTenants(payloads: readonly unknown[], headers: HeaderList): unknown[] {
  const anyField = /^/;
  const ids = new Set(payloads.flatMap((payload) => findTenantIds(payload, anyField)));
  return [...[...ids].sort(), ...tenantHeadersIn(headers)];
}

/** The host's name without its port. An IP address says nothing about the tenant, so it gives no entry. */
export function hostEntries(host: string | undefined, isKept: () => boolean): ContextEntry[] {
  const name = host?.replace(/^\[(.*)\].*$|\.?(?::\d*)?$/, '$1').toLowerCase();
  return name && !isIP(name) ? [deferEntry('host', () => name, isKept)] : [];
}

export function credentialsEntry(headers: HeaderList): ContextEntry {
  const credentials = pickHeaders(headers, (name) => IDENTITY_HEADER.test(name));
  return credentials.length > 0 ? createEntry('credentials', credentials) : NO_CREDENTIALS;
}

export function userIdEntry(headers: HeaderList): ContextEntry {
  const userIds = pickHeaders(headers, (name) => USER_ID_HEADER.test(name));
  return userIds.length > 0 ? createEntry('userId', userIds) : NO_USER_ID;
}

/** All headers and cookies that a retry would repeat. Not `keyHeader`, which may be quoted in one try and bare in the next. */
export function otherHeadersEntry(
  headers: readonly (readonly [name: string, value: unknown])[],
  keyHeader: string | undefined,
  isKept: () => boolean,
): ContextEntry {
  const read = (): unknown => {
    const valueOf = (wanted: string): unknown => headers.find(([name]) => name === wanted)?.[1];
    const counts = (name: string): boolean =>
      name !== keyHeader && name !== 'cookie' && !TRANSPORT_HEADER.test(name);
    const others = pickHeaders(headers, counts);
    const cookies = lastingCookies(valueOf('cookie') as string | undefined).sort();
    // A guest with no session yet differs from another only by its browser. An update changes the version numbers.
    const isGuest = cookies.length === 0 && !others.some(([name]) => IDENTITY_HEADER.test(name));
    const browser = isGuest && String(valueOf('user-agent')).replace(/[\d._]/g, '');
    return [others, cookies, browser];
  };
  // A guard may have put a list or an object there, which the handler could change.
  return headers.every(([, value]) => typeof value === 'string')
    ? deferEntry('otherHeaders', read, isKept)
    : createEntry('otherHeaders', read(), isKept);
}

/** The payload without what the sender's tracer has added. Of a user whom a guard has added, only the id counts. */
export function payloadEntry(payload: unknown): ContextEntry {
  if (!isPlainObject(payload)) return createEntry('payload', payload);
  const fields = Object.entries(payload).filter(([name]) => !TRACING_FIELD.test(name));
  const user = ['sub', 'id'].map((name) => idText(tryRead(payload.user, name))).find(Boolean);
  return createEntry('payload', { ...Object.fromEntries(fields), ...(user && { user }) });
}

/** The scopes `['a', 'b']` and `'["a","b"]'` have one store key, so this tells them apart. */
export function idShapeEntries(...ids: (Id | undefined)[]): ContextEntry[] {
  if (!ids.some((id) => id && /^[[{]/.test(id.text))) return [];
  const shapes = ids.map((id) => id?.isText);
  return [createEntry('idShape', shapes)];
}

/** The `name=value` pairs of a Cookie header, without those of load balancers and analytics. */
export function lastingCookies(header = ''): string[] {
  return splitCookies(header).filter((pair) => pair !== '' && !isChangingCookie(pair));
}

export function hasChangingCookie(header = ''): boolean {
  return header !== '' && splitCookies(header).some(isChangingCookie);
}

function splitCookies(header: string): string[] {
  return header.split(';').map((pair) => pair.trim());
}

function isChangingCookie(pair: string): boolean {
  const [name = ''] = pair.split('=', 1);
  return CHANGING_COOKIE.test(name);
}

function tenantHeadersIn(headers: HeaderList): unknown[] {
  return pickHeaders(headers, (name) => TENANT_HEADER.test(name));
}

/** The headers that count and that a retry would not change, sorted by their names in lower case. */
function pickHeaders(headers: HeaderList, counts: (name: string) => boolean): [string, unknown][] {
  const picked: [string, unknown][] = [];
  for (const [sentName, value] of headers) {
    const name = sentName.toLowerCase();
    if (!counts(name) || CHANGING_HEADER.test(name)) continue;
    picked.push([
      name,
      typeof value === 'string' ? withoutRepeats(value).replace(CERTIFICATE_HASH, '') : value,
    ]);
  }
  return picked.sort(([a], [b]) => Number(a > b) - Number(a < b));
}

const MAX_NESTING = 3;
/** Where Fastify, Mongoose and Sequelize keep the real fields. These are left out of an id's path. */
const WRAPPERS = ['raw', '_doc', 'dataValues'];
const ID_FIELDS = ['id', '_id', 'uuid', 'tenantId', 'organizationId', 'slug', 'code', 'name'];

/** The ids that name a tenant, as sorted texts such as `user.org=7`. It looks into the fields that `nested` matches. */
function findTenantIds(holder: unknown, nested: Pick<RegExp, 'test'>): string[] {
  const ids: string[] = [];
  const search = (fields: unknown, path: string[]): void => {
    const isList = Array.isArray(fields) || ArrayBuffer.isView(fields);
    if (typeof fields !== 'object' || fields === null || isList) return;
    const isToken = path.some((name) => TOKEN_FIELD.test(name));
    const readId = (name: string): void => {
      const id = idOfEntity(tryRead(fields, name));
      if (id) ids.push(`${spellPath(path, name)}=${id}`);
    };
    for (const name of Object.keys(fields)) {
      if (TENANT_FIELD.test(name) || (isToken && TENANT_CLAIM.test(name))) readId(name);
      else if (path.length < MAX_NESTING && nested.test(name)) {
        search(tryRead(fields, name), [...path, name]);
      }
    }
    if (!isPlainObject(fields)) TENANT_GETTERS.forEach(readId);
  };
  search(holder, []);
  return ids.sort();
}

/** `org_id`, `orgId` and `org.id` all become `org`. */
function spellPath(parents: string[], name: string): string {
  const field = name.toLowerCase().replace(/[-_]|id$/g, '');
  return [...parents.filter((each) => !WRAPPERS.includes(each)), field].join('.');
}

/** Of a whole account only the id counts, since the first request may have changed its balance. */
function idOfEntity(value: unknown): string | undefined {
  if (value === undefined) return undefined;
  return [value, ...ID_FIELDS.map((name) => tryRead(value, name))].map(idText).find(Boolean);
}

function idText(value: unknown): string | undefined {
  if (typeof value === 'string') return value;
  if (typeof value === 'bigint' || Number.isInteger(value)) return String(value);
  if (Buffer.isBuffer(value)) return value.toString('hex');
  // MongoDB's ObjectId.
  return (value as { toHexString?(): string } | undefined)?.toHexString?.();
}

/** A getter may throw, as for a relation that is not loaded. */
function tryRead(holder: unknown, name: string): unknown {
  try {
    return (holder as Record<string, unknown> | undefined)?.[name];
  } catch {
    return undefined;
  }
}
