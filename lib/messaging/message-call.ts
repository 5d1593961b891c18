import { isObservable } from 'rxjs';
import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import {
  contextOf,
  credentialFact,
  payloadFact,
  shapeFacts,
  tenantFacts,
  tenantHeadersIn,
  tenantIdsOfEvent,
  type Fact,
  type Headers,
} from '../identity/context.js';
import { canonical, fingerprintOf } from '../identity/fingerprint.js';
import { idDigest, storeKeyOf, subKeyOf, type Owner } from '../identity/store-key.js';
import { namesNobody, readScope, type Id, type Key } from '../identity/keys.js';
import {
  isNothing,
  looksForTenant,
  pickFingerprint,
  pickTenant,
  refuseIfStrict,
  select,
  type HandlerRules,
} from '../identity/selectors.js';

/** Each more doubles the keys that the retry of a job reads. */
const MAX_ADDED_IDS = 5;

/** A message or a method call. */
export interface ConsumerInput {
  /** A `request` is a message whose sender waits for a reply. A job is an `event`. */
  readonly kind: 'request' | 'event' | 'direct';
  /** What selectors are given. */
  readonly inputs: readonly unknown[];
  /** Where a selector that is a path starts, if not at the first input. */
  readonly pathStart?: unknown;
  /** What `fingerprint: true` compares. */
  readonly whole: unknown;
  /** Where an event's tenant ids are. */
  readonly payloads?: readonly unknown[];
  /** Its pattern if the handler has several, or its job's name. */
  readonly pattern?: string;
  /** What else makes it other work than an event with the same key. */
  readonly variant?: string;
  /** What a stored record may know an SQS message by: its own id, and the body of its `envelope` if it has one. */
  readonly former?: { readonly id: string; readonly envelope?: string };
  /** A job that has run before may have added to its data then. */
  readonly job?: { readonly id: unknown; readonly isRetried: boolean };
  /** What `tenant` is given. */
  readonly context?: unknown;
}

/** The key, and what else the message says of where it comes from. */
export interface Sent {
  readonly key: Key;
  readonly isBrokersId: boolean;
  readonly headers: () => Headers;
}

export function consumerCall(
  rules: HandlerRules,
  sent: Sent,
  consumed: ConsumerInput,
): MaybeAsync<Call> {
  const { settings, origin } = rules;
  const envelope = consumed.former?.envelope;
  return andThen(pickTenant(rules, consumed.context), (tenant) =>
    andThen(scopeOf(rules, consumed), (scope) =>
      andThen(fingerprintOfCall(rules, consumed), (fingerprint) => {
        const owner = { tenant, scope };
        const storeKey = storeKeyOf(owner, origin.process, sent.key.text);
        const isEvent = consumed.kind === 'event';
        const { facts, ...keys } =
          isEvent || sent.isBrokersId
            ? placeEvent(storeKey, rules, sent, consumed, owner)
            : { storeKey, facts: [] };
        if (!isEvent) facts.push(...callerFacts(rules, sent, consumed, owner));
        return {
          key: sent.key.text,
          ...keys,
          fingerprint,
          accepts: envelope
            ? (stored): boolean => stored === fingerprintOf([[envelope]])
            : undefined,
          context: contextOf([...facts, ...shapeFacts(tenant, scope)]),
          policy: settings,
          origin,
          hasScope: scope !== undefined,
        };
      }),
    ),
  );
}

function callerFacts(
  rules: HandlerRules,
  { key, headers }: Sent,
  { kind, whole, pattern }: ConsumerInput,
  { tenant, scope }: Owner,
): Fact[] {
  const args = kind === 'direct' ? (whole as unknown[]) : [];
  const facts = looksForTenant(rules, tenant) ? tenantFacts(key, headers(), ...args) : [];
  if (kind === 'direct') return facts;
  if (pattern !== undefined) facts.push({ kind: 'm', value: pattern });
  // A stream's messages have not arrived yet.
  if (rules.given.fingerprint === undefined && !isObservable(whole)) {
    facts.push(payloadFact(whole));
  }
  if (!key.isRandom && namesNobody(scope) && rules.settings.scope !== false) {
    facts.push(credentialFact(headers()));
  }
  return facts;
}

/** Nobody would hear an event's refusal, so another context is other work, under a key of its own. The same goes for a request under a broker's id. */
function placeEvent(
  bareKey: string,
  rules: HandlerRules,
  { isBrokersId, headers }: Sent,
  { payloads = [], pattern, variant, job, former }: ConsumerInput,
  owner: Owner,
): Pick<Call, 'storeKey' | 'formerKeys'> & { facts: Fact[] } {
  const byFormerId = former && [storeKeyOf(owner, rules.origin.process, former.id)];
  if (!isBrokersId && rules.settings.key === undefined) {
    return { storeKey: bareKey, formerKeys: former?.envelope ? byFormerId : undefined, facts: [] };
  }
  const ids = looksForTenant(rules, owner.tenant)
    ? [...tenantIdsOfEvent(payloads), ...tenantHeadersIn(headers())]
    : [];
  const work = [
    ...(pattern === undefined ? [] : [[pattern]]),
    ...(variant === undefined ? [] : [{ variant }]),
    ...(isBrokersId ? [{ payloads }] : []),
  ];
  const keyWith = (some: unknown[]): string =>
    subKeyOf(bareKey, 'for', idDigest(canonical([...work, ...some])));
  const hasContext = work.length + ids.length > 0;
  // It tells the bare key of an event that has no context from one that was stored with no regard to it.
  const facts: Fact[] = [{ kind: 'e', value: hasContext }];
  if (!hasContext) return { storeKey: bareKey, facts };
  if (job) facts.push({ kind: 'j', value: job.id });
  const earlier = job?.isRetried && ids.length <= MAX_ADDED_IDS ? subsetsOf(ids).map(keyWith) : [];
  return {
    storeKey: keyWith(ids),
    formerKeys: isBrokersId ? byFormerId : [...earlier, bareKey],
    facts,
  };
}

/** The whole first, and the empty one last. */
function subsetsOf(ids: unknown[]): unknown[][] {
  return ids.reduce<unknown[][]>((all, id) => all.flatMap((some) => [[...some, id], some]), [[]]);
}

function fingerprintOfCall(
  rules: HandlerRules,
  { kind, inputs, pathStart, whole }: ConsumerInput,
): MaybeAsync<string> {
  const hash = (compared: unknown): string => fingerprintOf([compared]);
  const { fingerprint } = rules.settings;
  if (typeof fingerprint === 'boolean') return fingerprint ? hash(whole) : '';
  if (kind !== 'event') return andThen(pickFingerprint(rules, inputs), hash);
  return andThen(select(rules, 'fingerprint', inputs, pathStart), (picked) => {
    const fault = `The fingerprint option of ${rules.name} yielded nothing, so an event was told by its key alone.`;
    if (isNothing(picked)) rules.log.error(fault, fault);
    return hash(picked);
  });
}

/** A consumer may have no credentials to fall back on, so a scope of its own must resolve. */
function scopeOf(
  rules: HandlerRules,
  { inputs, pathStart }: ConsumerInput,
): MaybeAsync<Id | undefined> {
  const { settings, name, log } = rules;
  if (!settings.scope) return undefined;
  const pick = (): unknown => select(rules, 'scope', inputs, pathStart);
  return andThen(rules.hasModuleScope ? leniently(pick) : pick(), (picked) => {
    const scope = readScope(picked);
    if (scope) return scope;
    const fault = `The scope option yielded nothing on ${name}.`;
    if (!rules.hasModuleScope) {
      throw misuse(`${fault} Have it return the caller's id, or set scope: false.`);
    }
    refuseIfStrict(rules, 'scope');
    log.warnOnce(
      `${fault} Such calls share one namespace. Give it a scope of its own, or scope: false.`,
    );
    return undefined;
  });
}

/**
 * The module's scope may be written for requests only, and throw on anything else. A rejection is not
 * passed over: it may be a failed lookup, whose retry would land in another namespace and run again.
 */
function leniently(pick: () => unknown): unknown {
  try {
    return pick();
  } catch {
    return undefined;
  }
}
