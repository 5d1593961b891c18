// What tells two calls apart besides their store key and fingerprint, which stored records have fixed.
import { isIP } from 'node:net';
import type { Context } from '../engine/call.js';
import { canonical, isPlainObject } from './fingerprint.js';
import { idDigest } from './store-key.js';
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

/** By the letter under which each is stored, with the words that a refusal has for it. */
const KINDS = {
  t: 'another tenant',
  h: 'another host',
  c: 'other credentials',
  o: 'other headers or cookies',
  p: 'another payload',
  m: 'another pattern',
  n: 'other digits in a long number',
  s: 'another scope',
  u: 'another user',
  // These refuse nothing, and only say whose a former key is: whether an event had a context, and a job's id.
  e: undefined,
  j: undefined,
};

const MAX_NESTING = 3;
const WRAPPERS = ['raw', '_doc', 'dataValues'];
const ID_FIELDS = ['id', '_id', 'uuid', 'tenantId', 'organizationId', 'slug', 'code', 'name'];

/** One thing that is compared. If it is not `kept`, it is there only to compare with what an earlier call kept. */
export interface Fact {
  readonly kind: keyof typeof KINDS;
  readonly value: unknown;
  readonly isKept?: () => boolean;
}

export type Headers = Iterable<readonly [string, unknown]>;

/** The facts as digests, taken now, since the handler may change what they were read from. */
export function contextOf(facts: readonly Fact[]): Context | undefined {
  if (facts.length === 0) return undefined;
  const digests = facts.map(({ kind, value }) => kind + idDigest(canonical(value)));
  // A kind that this call cannot know, such as the host behind an IP address, is passed over.
  const differs = (earlier: string): boolean =>
    !digests.includes(earlier) && digests.some((own) => own[0] === earlier[0]);
  const differences = (kept = ''): (string | undefined)[] =>
    kept
      .split('.')
      .filter(differs)
      .map(([kind]) => KINDS[kind as Fact['kind']]);
  return {
    digests,
    kept: () => digests.filter((_, index) => facts[index]?.isKept?.() ?? true).join('.'),
    differenceFrom: (kept) => differences(kept).find(Boolean),
    matches: (kept) => differences(kept).length === 0,
  };
}

/**
 * Each id is a fact of its own, so that a retry may have one more: the first request may have created
 * the user's organization. It cannot have added a header, so those are one fact.
 */
export function tenantFacts({ isRandom }: Key, headers: Headers, ...holders: unknown[]): Fact[] {
  const sent = tenantHeadersIn(headers);
  const ids = holders
    .flatMap((holder) => tenantIdsIn(holder))
    .filter((id) => !(isRandom && SWITCHED_TENANT.test(id)));
  const isKept = (): boolean => sent.length + ids.length > 0;
  return [sent, ...new Set(ids)].map((value) => ({ kind: 't', value, isKept }));
}

export function tenantHeadersIn(headers: Headers): unknown[][] {
  return pickHeaders(headers, (name) => TENANT_HEADER.test(name));
}

export function hostFacts(host: string | undefined, isKept: Fact['isKept']): Fact[] {
  const name = host?.replace(/^\[(.*)\].*$|\.?(?::\d*)?$/, '$1').toLowerCase();
  return name && !isIP(name) ? [{ kind: 'h', value: name, isKept }] : [];
}

export function credentialFact(headers: Headers): Fact {
  return { kind: 'c', value: pickHeaders(headers, (name) => IDENTITY_HEADER.test(name)) };
}

export function userIdFacts(headers: Headers): Fact[] {
  const value = pickHeaders(headers, (name) => USER_ID_HEADER.test(name));
  return [{ kind: 'u', value, isKept: () => value.length > 0 }];
}

/** Without what the sender's tracer has added, and with only the id of a user whom a guard has added. */
export function payloadFact(payload: unknown): Fact {
  if (!isPlainObject(payload)) return { kind: 'p', value: payload };
  const fields = Object.entries(payload).filter(([name]) => !TRACING_FIELD.test(name));
  const user = [read(payload.user, 'sub'), read(payload.user, 'id')].map(scalarId).find(Boolean);
  return { kind: 'p', value: { ...Object.fromEntries(fields), ...(user && { user }) } };
}

/** `keyHeader` may be quoted in one try and bare in the next. */
export function otherHeadersFact(
  { cookie, ...headers }: Readonly<Record<string, unknown>> & { cookie?: string },
  keyHeader: string | undefined,
  isKept: Fact['isKept'],
): Fact {
  const counts = (name: string): boolean => name !== keyHeader && !TRANSPORT_HEADER.test(name);
  const [others, cookies] = [pickHeaders(Object.entries(headers), counts), lastingCookies(cookie)];
  // Only its browser says anything of a guest with no session yet. An update changes the numbers.
  const isNew = cookies.length === 0 && !others.some(([name]) => IDENTITY_HEADER.test(name));
  const browser = isNew && String(headers['user-agent']).replace(/[\d._]/g, '');
  return { kind: 'o', value: [others, cookies.sort(), browser], isKept };
}

/** The list `['a', 'b']` and the text `'["a","b"]'` have one store key. */
export function shapeFacts(...ids: (Id | undefined)[]): Fact[] {
  const mayBeConfused = ids.some((id) => id && /^[[{]/.test(id.text));
  return mayBeConfused ? [{ kind: 's', value: ids.map((id) => id?.isText) }] : [];
}

/** The `name=value` pairs of a Cookie header, without those of load balancers and analytics. */
export function lastingCookies(header = ''): string[] {
  return header
    .split(';')
    .map((pair) => pair.trim())
    .filter((pair) => pair !== '' && !CHANGING_COOKIE.test(nameOfCookie(pair)));
}

export function hasChangingCookie(header = ''): boolean {
  return header.split(';').some((pair) => CHANGING_COOKIE.test(nameOfCookie(pair.trim())));
}

/** An event may have them in any field. */
export function tenantIdsOfEvent(payloads: readonly unknown[]): string[] {
  return [...new Set(payloads.flatMap((payload) => tenantIdsIn(payload, /^/)))].sort();
}

/** The ids that name a tenant, as sorted texts such as `user.org=7`. It looks into the fields that `nested` matches. */
function tenantIdsIn(holder: unknown, nested = NESTED_FIELDS): string[] {
  const ids = new Set<string>();
  const search = (fields: unknown, path: string[]): void => {
    const isList = Array.isArray(fields) || ArrayBuffer.isView(fields);
    if (typeof fields !== 'object' || fields === null || isList) return;
    const isToken = path.some((name) => TOKEN_FIELD.test(name));
    for (const name of [...Object.keys(fields), ...(isPlainObject(fields) ? [] : TENANT_GETTERS)]) {
      if (TENANT_FIELD.test(name) || (isToken && TENANT_CLAIM.test(name))) {
        const id = idIn(read(fields, name));
        // `org_id` and `org.id` are one name, and so is a field wherever a framework or an ORM has wrapped it.
        const owners = path.filter((each) => !WRAPPERS.includes(each));
        if (id) {
          ids.add(`${[...owners, name.toLowerCase().replace(/[-_]|id$/g, '')].join('.')}=${id}`);
        }
      } else if (path.length < MAX_NESTING && nested.test(name)) {
        search(read(fields, name), [...path, name]);
      }
    }
  };
  search(holder, []);
  return [...ids].sort();
}

/** Of a whole account only its id, since the first request may have changed its balance. */
function idIn(value: unknown): string | undefined {
  const candidates = [value, ...ID_FIELDS.map((name) => read(value, name))];
  return candidates.map(scalarId).find(Boolean);
}

function scalarId(value: unknown): string | undefined {
  if (typeof value === 'string') return value;
  if (typeof value === 'bigint' || Number.isInteger(value)) return String(value);
  if (Buffer.isBuffer(value)) return value.toString('hex');
  return (value as { toHexString?(): string } | undefined)?.toHexString?.();
}

/** A getter may throw, as for a relation that is not loaded. */
function read(holder: unknown, name: string): unknown {
  try {
    return (holder as Record<string, unknown> | undefined)?.[name];
  } catch {
    return undefined;
  }
}

function pickHeaders(headers: Headers, counts: (name: string) => boolean): [string, unknown][] {
  return Array.from(headers, ([name, value]): [string, unknown] => [name.toLowerCase(), value])
    .filter(([name]) => counts(name) && !CHANGING_HEADER.test(name))
    .map(([name, value]): [string, unknown] => [
      name,
      typeof value === 'string' ? withoutRepeats(value).replace(CERTIFICATE_HASH, '') : value,
    ])
    .sort(([a], [b]) => Number(a > b) - Number(a < b));
}

function nameOfCookie(pair: string): string {
  return pair.split('=', 1).join();
}
