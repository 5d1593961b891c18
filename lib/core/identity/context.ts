// What tells two calls apart besides their store key and fingerprint, which stored records have fixed.
import { isIP } from 'node:net';
import type { Context } from '../engine/call.js';
import { canonical, isPlainObject } from './fingerprint.js';
import { idDigest, withoutRepeats, type Id } from './keys.js';
import {
  CHANGING_COOKIE,
  CHANGING_HEADER,
  CSRF,
  IDENTITY_HEADER,
  NESTED_FIELDS,
  TENANT_CLAIM,
  TENANT_FIELD,
  TENANT_GETTERS,
  TENANT_HEADER,
  TRANSPORT_HEADER,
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
};

const MAX_NESTING = 3;
const ID_FIELDS = ['id', '_id', 'uuid', 'slug', 'code'];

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
  return {
    digests,
    kept: () => digests.filter((_, index) => facts[index]?.isKept?.() ?? true).join('.'),
    differenceFrom(kept = ''): string | undefined {
      // A kind that this call cannot know, such as the host behind an IP address, is passed over.
      const differs = (earlier: string): boolean =>
        !digests.includes(earlier) && digests.some((own) => own[0] === earlier[0]);
      const kind = kept.split('.').find(differs)?.[0] as Fact['kind'] | undefined;
      return kind && KINDS[kind];
    },
  };
}

/**
 * Each id is a fact of its own, so that a retry may have one more: the first request may have created
 * the user's organization. It cannot have added a header, so those are one fact.
 */
export function tenantFacts(headers: Headers, ...holders: unknown[]): Fact[] {
  const sent = tenantHeadersIn(headers);
  const ids = tenantIdsIn(...holders);
  const isKept = (): boolean => sent.length + ids.length > 0;
  return [sent, ...ids].map((value) => ({ kind: 't', value, isKept }));
}

export function tenantHeadersIn(headers: Headers): unknown[][] {
  return pickHeaders(headers, (name) => TENANT_HEADER.test(name));
}

export function hostFacts(host: string | undefined, isKept: Fact['isKept']): Fact[] {
  const name = host?.replace(/^\[(.*)\].*$|\.?(?::\d*)?$/, '$1').toLowerCase();
  return name && !isIP(name) ? [{ kind: 'h', value: name, isKept }] : [];
}

export function credentialFact(headers: Headers, isKept?: Fact['isKept']): Fact {
  return { kind: 'c', value: pickHeaders(headers, (name) => IDENTITY_HEADER.test(name)), isKept };
}

/** `keyHeader` may be quoted in one try and bare in the next. */
export function otherHeadersFact(
  { cookie, ...headers }: Readonly<Record<string, unknown>> & { cookie?: string },
  keyHeader: string | undefined,
  isKept: Fact['isKept'],
): Fact {
  const counts = (name: string): boolean => name !== keyHeader && !TRANSPORT_HEADER.test(name);
  const cookies = lastingCookies(cookie).filter((pair) => !CSRF.test(nameOfCookie(pair)));
  return {
    kind: 'o',
    value: [pickHeaders(Object.entries(headers), counts), cookies.sort()],
    isKept,
  };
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

/** The ids that name a tenant, as sorted `name=id` texts. */
export function tenantIdsIn(...holders: unknown[]): string[] {
  const ids = new Set<string>();
  const search = (fields: unknown, depth: number): void => {
    const isList = Array.isArray(fields) || ArrayBuffer.isView(fields);
    if (typeof fields !== 'object' || fields === null || isList) return;
    for (const name of [...Object.keys(fields), ...(isPlainObject(fields) ? [] : TENANT_GETTERS)]) {
      if (TENANT_FIELD.test(name) || (depth > 0 && TENANT_CLAIM.test(name))) {
        const id = idIn(read(fields, name));
        if (id) ids.add(`${name.toLowerCase().replace(/[-_]/g, '')}=${id}`);
      } else if (depth < MAX_NESTING && NESTED_FIELDS.test(name)) {
        search(read(fields, name), depth + 1);
      }
    }
  };
  for (const holder of holders) search(holder, 0);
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

function pickHeaders(headers: Headers, counts: (name: string) => boolean): unknown[][] {
  return Array.from(headers, ([name, value]): [string, unknown] => [name.toLowerCase(), value])
    .filter(([name]) => counts(name) && !CHANGING_HEADER.test(name))
    .map(([name, value]): [string, unknown] => [
      name,
      typeof value === 'string' ? withoutRepeats(value) : value,
    ])
    .sort(([a], [b]) => Number(a > b) - Number(a < b));
}

function nameOfCookie(pair: string): string {
  return pair.split('=', 1).join();
}
