import type { Backoff } from './backoff.js';
import type { KeptRecord } from './record.js';

/** The options that the engine acts on, with durations in milliseconds. */
export interface Policy {
  readonly enabled: boolean;
  readonly strict: boolean;
  readonly ttl: number;
  readonly lease: number;
  readonly maxRunTime: number;
  readonly onConflict: 'reject' | 'wait';
  readonly wait: Backoff;
  readonly retryAfter: number;
  readonly onAbandoned: 'retry' | 'reject';
  readonly onStoreError: 'reject' | 'proceed';
  readonly maxResponseSize: number;
}

/** Where a call came from. */
export interface Origin {
  readonly source: 'http' | 'message' | 'graphql' | 'method' | 'service';
  /** The `process` option, which on a handler defaults to `Class.method`. */
  readonly process: string;
  /** The method and path pattern, on a route: `POST /orders/:id`. */
  readonly route?: string;
}

/** What every entry point reduces its work to. */
export interface Call {
  /** The caller's key, or its hash under `hashKey`. */
  readonly key: string;
  readonly storeKey: string;
  readonly fingerprint: string;
  readonly policy: Policy;
  readonly origin: Origin;
  /** For `willReplay`. Credentials are not enough, since many callers may send one cookie. */
  readonly hasScope?: boolean;
  /** A step is part of its attempt, so only its errors are reported. */
  readonly isStep?: boolean;
  /** The store key of a step's attempt. */
  readonly parentKey?: string;
  /** The step's name. The slots of the steps' index have none. */
  readonly step?: string;
  /** A message that nobody would deliver again. */
  readonly isLastCopy?: boolean;
  /** What `willReplay` has read for this call, which then goes to the store no more. */
  readonly found?: { readonly record: KeptRecord; readonly storeTime: number };
}

/** What a message should blame for the call's value. */
export function ownerOf({ origin, step }: Call): string {
  return step === undefined
    ? origin.process
    : `the step ${JSON.stringify(step)} of ${origin.process}`;
}
