import { misuse } from '../errors.js';
import type { Backoff } from '../time.js';
import type { Enclosure } from './enclosure.js';
import type { KeptRecord } from './record.js';

/** The options that the engine acts on, with durations in milliseconds. */
export interface Policy {
  readonly enabled: boolean;
  readonly ttl: number;
  readonly lease: number;
  readonly maxRunTime: number;
  readonly undoAfter: number;
  readonly onConflict: 'reject' | 'wait';
  readonly wait: Backoff;
  readonly retryAfter: number;
  readonly onAbandoned: 'retry' | 'reject';
  readonly onStoreError: 'reject' | 'proceed';
  readonly maxResponseSize: number;
}

/** Where a call came from. */
export interface Origin {
  /** The kind of entry point: `'http'` for a route, `'graphql'` for a mutation, and so on. */
  readonly source: 'http' | 'message' | 'graphql' | 'method' | 'service';
  /** The `process` option, or the handler's default. */
  readonly process: string;
  /** The method and path pattern, on a route: `POST /orders/:id`. */
  readonly route?: string;
}

export const DIRECT_CALLS: Origin['source'][] = ['method', 'service'];

/** What a call must share with the one that was recorded, besides the store key and the fingerprint. */
export interface Context {
  digests(): string[];
  /** What is stored with its records. */
  kept(): string;
  /** In words, what the recorded call had instead. Undefined if this call may have its result. */
  differenceFrom(kept: string | undefined): string | undefined;
  /** Whether a record under a former key is this call's own. */
  matches(kept: string | undefined): boolean;
}

/**
 * What every entry point reduces its work to. If it continues a call that is stored under a former key or
 * with a fingerprint that it accepts, the engine changes it in place, so that all who hold it report that key.
 */
export interface Call {
  /** The caller's key, or its hash under `hashKey`. */
  readonly key: string;
  storeKey: string;
  /** Where the store may have this call already. These are read first, and the first that holds something is used. */
  formerKeys?: readonly string[];
  fingerprint: string;
  /** Whether a stored fingerprint that is not its own also stands for this call. */
  readonly accepts?: (fingerprint: string) => boolean;
  readonly context?: Context;
  readonly policy: Policy;
  readonly origin: Origin;
  /** The hashes of its tenant and its scope, for a store key that is too long to show them. */
  readonly owner?: () => string;
  /** For its follow-ups. The store key has it only as a hash. */
  readonly tenant?: string;
  /** The caller gave no key, so it has a random one for the sake of its follow-ups. */
  readonly isKeyless?: boolean;
  /** For `willReplay`. Credentials are not enough, since many callers may send one cookie. */
  readonly hasScope?: boolean;
  /** A step is part of its attempt, so only its errors are reported. */
  readonly isStep?: boolean;
  /** The store key of a step's attempt. */
  readonly parentKey?: string;
  /** The step's name. The slots of the steps' index have none. */
  readonly step?: string;
  /** Its caller has been answered, so a failure of the store is not reported for it again. */
  readonly isQuiet?: boolean;
  /** A message that nobody would deliver again. */
  readonly isLastCopy?: boolean;
  /** How it pauses while its key is in use. Resolves to false if it must stop waiting. */
  readonly pause?: (milliseconds: number) => Promise<boolean>;
  /** The decorators that have made this call, and may undo it. */
  readonly enclosure?: Enclosure;
  /** What `willReplay` has read for this call, which then goes to the store no more. */
  readonly found?: { readonly record: KeptRecord; readonly storeTime: number };
}

/** What a message should blame for the call's value. */
export function ownerOf({ origin, step }: Call): string {
  return step === undefined
    ? origin.process
    : `the step ${JSON.stringify(step)} of ${origin.process}`;
}

/** Whether any running work may have made it. */
export function isDirect({ origin }: Call): boolean {
  return DIRECT_CALLS.includes(origin.source);
}

/** Its work would start only after the key was recorded as done. */
export function refuseObservable<T>(owner: Call | string, value: T): T {
  const { subscribe, pipe } = Object(value) as Record<string, unknown>;
  if (typeof subscribe !== 'function' || typeof pipe !== 'function') return value;
  throw misuse(
    `An Observable was returned by ${typeof owner === 'string' ? owner : ownerOf(owner)}, so its work would start after the key was done. Return lastValueFrom() of it instead.`,
  );
}
