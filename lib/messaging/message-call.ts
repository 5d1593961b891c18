// The call of a message, a job or a provider's method.
import { isObservable } from 'rxjs';
import { misuse } from '../errors.js';
import type { Call } from '../engine/call.js';
import {
  buildCall,
  type Address,
  type CallerId,
  type Identity,
  type Part,
} from '../identity/build-call.js';
import {
  createEntry,
  credentialsEntry,
  findEventTenants,
  payloadEntry,
  tenantEntries,
  type ContextEntry,
  type HeaderList,
} from '../identity/context.js';
import { canonical, fingerprintOf } from '../identity/fingerprint.js';
import { namesNobody, readScope, type Key } from '../identity/keys.js';
import {
  detectsTenant,
  isNothing,
  refuseIfNothing,
  refuseIfStrict,
  select,
  tenantPart,
  type HandlerRules,
} from '../identity/selectors.js';
import { buildStoreKey, idDigest, subKeyOf } from '../identity/store-key.js';

/** The retry of a job reads one former key for each subset of its tenant ids, so each more doubles them. */
const MAX_IDS_OF_RETRIED_JOB = 5;

/** What a message handler or a method was called with. */
export interface ConsumerInput {
  /** A `request` is a message whose sender waits for a reply. A job is an `event`. A `direct` call has no broker. */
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
  readonly job?: { readonly id: unknown; readonly isRetried: boolean };
  /** What `tenant` is given. */
  readonly context?: unknown;
}

/** The input, once its key has been found. */
interface KeyedInput extends ConsumerInput {
  readonly key: Key;
  /** The key is the broker's id for the message, and not one that the sender or the app chose. */
  readonly isBrokersId: boolean;
  readonly headers: () => HeaderList;
}

export function buildConsumerCall(rules: HandlerRules, input: KeyedInput): Promise<Call> {
  const isEvent = input.kind === 'event';
  const envelope = input.former?.envelope;
  return buildCall(rules, {
    key: input.key,
    tenant: tenantPart(rules, input.context),
    caller: scopePart(rules, input),
    content: fingerprintPart(rules, input),
    locate: (identity) =>
      isEvent || input.isBrokersId
        ? locateEvent(rules, input, identity)
        : { storeKey: buildStoreKey(identity, rules.origin.process) },
    compare: (identity, fingerprint) => ({
      fingerprint,
      accepts: envelope ? (stored): boolean => stored === fingerprintOf([[envelope]]) : undefined,
      entries: isEvent ? [] : waitingCallerEntries(rules, input, identity),
    }),
  });
}

function scopePart(rules: HandlerRules, { inputs, pathStart }: ConsumerInput): Part<CallerId> {
  const { settings, name, log, hasModuleScope } = rules;
  if (!settings.scope) return { read: () => ({}) };
  return {
    select: () => {
      try {
        return select(rules, 'scope', inputs, pathStart);
      } catch (error) {
        // The module's scope may be written for requests only, and throw on anything else. A rejection is not
        // passed over: it may be a failed lookup, whose retry would land in another namespace and run again.
        if (hasModuleScope) return undefined;
        throw error;
      }
    },
    read: (selected) => {
      const scope = readScope(selected);
      if (scope) return { scope };
      // A consumer may have no credentials to fall back on, so a scope of its own must yield an id.
      const fault = `The scope option returned nothing on ${name}.`;
      if (!hasModuleScope) {
        throw misuse(`${fault} Have it return the caller's id, or set scope: false.`);
      }
      refuseIfStrict(rules, 'scope');
      log.warnOnce(
        `${fault} Such calls share their keys, so two callers with the same key get one result. ` +
          "It is the module's scope, which may be written for HTTP requests. Give this handler a scope of its own, or scope: false.",
      );
      return {};
    },
  };
}

function fingerprintPart(
  rules: HandlerRules,
  { kind, inputs, pathStart, whole }: ConsumerInput,
): Part<string> {
  const { fingerprint } = rules.settings;
  if (typeof fingerprint === 'boolean') {
    return { read: () => (fingerprint ? fingerprintOf([whole]) : '') };
  }
  const isEvent = kind === 'event';
  return {
    select: () => select(rules, 'fingerprint', inputs, isEvent ? pathStart : undefined),
    read: (selected) => {
      if (!isEvent) refuseIfNothing(rules, selected);
      else if (isNothing(selected)) {
        const fault = `The fingerprint option of ${rules.name} returned nothing, so only an event's key was compared, and not its content. Check the option's path or function.`;
        rules.log.error(fault, fault);
      }
      return fingerprintOf([selected]);
    },
  };
}

/** The context of a caller who waits for the result, and so can be refused if that context differs. */
function waitingCallerEntries(
  rules: HandlerRules,
  { kind, whole, pattern, headers }: KeyedInput,
  { key, tenant, scope }: Identity,
): ContextEntry[] {
  const args = kind === 'direct' ? (whole as unknown[]) : [];
  const entries = detectsTenant(rules, tenant) ? tenantEntries(key, headers(), args) : [];
  if (kind === 'direct') return entries;
  if (pattern !== undefined) entries.push(createEntry('pattern', pattern));
  // The messages of a stream have not arrived yet, so they cannot be compared.
  if (rules.given.fingerprint === undefined && !isObservable(whole)) {
    entries.push(payloadEntry(whole));
  }
  if (!key.isRandom && namesNobody(scope) && rules.settings.scope !== false) {
    entries.push(credentialsEntry(headers()));
  }
  return entries;
}

/**
 * Nobody would see an event's refusal. So an event with a known key and another context is other work,
 * and its context goes into its store key. The same goes for a request that has only the broker's id.
 */
function locateEvent(rules: HandlerRules, input: KeyedInput, identity: Identity): Address {
  const { isBrokersId, payloads = [], pattern, variant, job, former } = input;
  const { process } = rules.origin;
  const bareKey = buildStoreKey(identity, process);
  const formerIdKeys = former && [
    buildStoreKey({ ...identity, key: { text: former.id } }, process),
  ];
  // A key that the sender made for this purpose names one event by itself.
  if (!isBrokersId && rules.settings.key === undefined) {
    return { storeKey: bareKey, formerKeys: former?.envelope ? formerIdKeys : undefined };
  }

  const tenants = detectsTenant(rules, identity.tenant)
    ? findEventTenants(payloads, input.headers())
    : [];
  const work = [
    ...(pattern === undefined ? [] : [[pattern]]),
    ...(variant === undefined ? [] : [{ variant }]),
    ...(isBrokersId ? [{ payloads }] : []),
  ];
  const hasContext = work.length + tenants.length > 0;
  // This marks a record under the bare key as that of an event with no context, so that one with a context passes it by.
  const entries = [createEntry('eventHasContext', hasContext)];
  if (!hasContext) return { storeKey: bareKey, entries };
  if (job) entries.push(createEntry('jobId', job.id));

  const keyFor = (ids: unknown[]): string =>
    subKeyOf(bareKey, 'for', idDigest(canonical([...work, ...ids])));
  // An earlier run of a job may have added ids to its data, so that run may be stored under any subset of them.
  const mayHaveGrown = job?.isRetried && tenants.length <= MAX_IDS_OF_RETRIED_JOB;
  const earlierKeys = mayHaveGrown ? subsetsOf(tenants).map(keyFor) : [];
  return {
    storeKey: keyFor(tenants),
    formerKeys: isBrokersId ? formerIdKeys : [...earlierKeys, bareKey],
    entries,
  };
}

/** The whole list first, and the empty one last. */
function subsetsOf(ids: unknown[]): unknown[][] {
  return ids.reduce<unknown[][]>((all, id) => all.flatMap((some) => [[...some, id], some]), [[]]);
}
