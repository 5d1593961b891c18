// Every entry point describes where the parts of its call are, and `buildCall` puts them together.
import { isThenable } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import { createContext, idShapeEntries, type ContextEntry } from './context.js';
import type { Id, Key } from './keys.js';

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
 * Nothing is awaited before the app's data has been read, unless a selector is async. Even one `await` would
 * let the next request's guards change what a selector reads, or a method's caller change its arguments.
 */
export async function buildCall<Content>(
  { settings, origin }: { settings: Call['policy']; origin: Call['origin'] },
  parts: CallParts<Content>,
): Promise<Call> {
  const values = readTogether(parts.tenant, parts.caller, parts.content);
  const [tenant, caller, content] = isThenable(values) ? await values : values;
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
    hasScope: caller.scope !== undefined,
  };
}

/** Calls the selectors in one synchronous block, which a throw ends. Gives a promise only if it has to. */
function readTogether<Values extends unknown[]>(
  ...parts: { [Index in keyof Values]: Part<Values[Index]> }
): Values | Promise<Values> {
  const values: unknown[] = [];
  try {
    for (const { select, read } of parts) {
      const selected = select?.();
      values.push(isThenable(selected) ? selected.then(read) : read(selected));
    }
  } catch (error) {
    // An earlier selector may yet reject, and its error comes first.
    values.push(Promise.reject(error as Error));
  }
  return (values.some(isThenable) ? awaitInOrder(values) : values) as Values | Promise<Values>;
}

/** Like `Promise.all`, but if several fail, the error is that of the first in the list, however late it comes. */
async function awaitInOrder(pending: unknown[]): Promise<unknown[]> {
  // This marks every rejection as handled, including those that the loop never reaches.
  void Promise.allSettled(pending);
  const values: unknown[] = [];
  for (const value of pending) values.push(await value);
  return values;
}
