// Every entry point describes where the parts of its call are, and `buildCall` puts them together.
import { isThenable } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import { createContext, idShapeEntries, type ContextEntry } from './context.js';
import type { Id, Key } from './keys.js';
import { writeOwner } from './store-key.js';

/** Where one part of a call comes from. */
export interface Part<T> {
  /** Calls the app's selector, if the part has one. That may give a promise. */
  readonly select?: () => unknown;
  /** Checks the selected value and turns it into text or a hash, which the app cannot change afterwards. */
  readonly read: (selected: unknown) => T;
}

/** Who is calling. */
export interface CallerId {
  readonly scope?: Id;
  /** What a request with no scope is known by. They go into its fingerprint. */
  readonly credentials?: readonly unknown[];
  /** Stored fingerprints may have these instead, with the cookies of load balancers and analytics. */
  readonly formerCredentials?: readonly unknown[];
}

/** A key, and whose it is. */
export interface Identity extends CallerId {
  readonly key: Key;
  readonly tenant?: Id;
}

/** Where a call is stored. */
export interface Address extends Pick<Call, 'storeKey' | 'formerKeys'> {
  /** What tells whether a record under a former key is this call's. */
  readonly entries?: readonly ContextEntry[];
}

/** What a retry must have in common with the first call to get its result. */
export interface Comparison extends Pick<Call, 'fingerprint' | 'accepts'> {
  readonly entries?: readonly ContextEntry[];
}

export interface CallParts<Content> {
  /** The entry point finds this first, since without a key there is no call, and no other selector runs. */
  readonly key: Key;
  readonly tenant: Part<Id | undefined>;
  readonly caller: Part<CallerId>;
  /** What the fingerprint is made from. */
  readonly content: Part<Content>;
  readonly locate: (identity: Identity) => Address;
  readonly compare: (identity: Identity, content: Content) => Comparison | Promise<Comparison>;
}

/**
 * The selectors run in order, since one may read what an earlier one has looked up. Only an async one is
 * awaited. Even one needless `await` would let the next request's guards change what a selector reads.
 */
export async function buildCall<Content>(
  { settings, origin }: { settings: Call['policy']; origin: Call['origin'] },
  parts: CallParts<Content>,
): Promise<Call> {
  let tenant = readPart(parts.tenant);
  if (isThenable(tenant)) tenant = await tenant;
  let caller = readPart(parts.caller);
  if (isThenable(caller)) caller = await caller;
  const content = await readPart(parts.content);
  const identity: Identity = { key: parts.key, tenant, ...caller };

  const address = parts.locate(identity);
  const comparison = await parts.compare(identity, content);
  return {
    key: parts.key.text,
    storeKey: address.storeKey,
    formerKeys: address.formerKeys,
    fingerprint: comparison.fingerprint,
    accepts: comparison.accepts,
    context: createContext([
      ...(address.entries ?? []),
      ...(comparison.entries ?? []),
      ...idShapeEntries(tenant, caller.scope),
    ]),
    policy: settings,
    origin,
    owner: () => writeOwner(identity.tenant, identity.scope),
    tenant: tenant?.text,
    hasScope: caller.scope !== undefined,
  };
}

function readPart<T>({ select, read }: Part<T>): T | PromiseLike<T> {
  const selected = select?.();
  return isThenable(selected) ? selected.then(read) : read(selected);
}
