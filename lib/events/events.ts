import type { Origin } from '../engine/call.js';
import type { IdempotencyErrorCode } from '../errors.js';

/** What happened. `duration` is the attempt's and `storeTime` one store call's, in milliseconds. */
export type EventDetail =
  | { readonly type: 'miss'; readonly storeTime: number }
  | { readonly type: 'hit'; readonly storeTime: number }
  | { readonly type: 'contention'; readonly storeTime: number }
  | { readonly type: 'mismatch'; readonly storeTime: number }
  | { readonly type: 'takeover' }
  | { readonly type: 'lease-lost' }
  /** A caller was refused, or a message will not be handled. `key` is empty if there is no valid one. */
  | { readonly type: 'rejected'; readonly code: IdempotencyErrorCode }
  | {
      readonly type: 'complete';
      readonly duration: number;
      readonly storeTime: number;
      /** False if the key says "done, result not kept". */
      readonly kept: boolean;
    }
  | {
      readonly type: 'skip';
      readonly duration: number;
      readonly storeTime: number;
      readonly status: number;
    }
  | { readonly type: 'release'; readonly duration: number; readonly storeTime: number }
  /** The key is closed, and its steps are to be undone. */
  | { readonly type: 'undone' }
  /** Unfinished work will not be undone, since `step` has no `undo`. Somebody has to settle it. */
  | { readonly type: 'no-return'; readonly step: string }
  /** A try of a follow-up begins. `tries` counts from 1. */
  | { readonly type: 'follow-up-due'; readonly name: string; readonly tries: number }
  | { readonly type: 'follow-up-done'; readonly name: string; readonly tries: number }
  | {
      readonly type: 'follow-up-failed';
      readonly name: string;
      readonly tries: number;
      readonly cause: unknown;
    }
  /** It fell due `delay` milliseconds ago, which is over five minutes, and is still not done. */
  | { readonly type: 'follow-up-overdue'; readonly name: string; readonly delay: number }
  | { readonly type: 'error'; readonly operation: FailedOperation; readonly cause: Error };

/** A store method, a use of the table of follow-ups (`outbox`), or the writing (`encode`) or reading (`decode`) of a record. */
export type FailedOperation =
  'claim' | 'renew' | 'complete' | 'release' | 'get' | 'delete' | 'outbox' | 'encode' | 'decode';

/** One entry of `IdempotencyService.events$`. `IdempotencyEvent<'hit'>` narrows it to a type. */
export type IdempotencyEvent<Type extends EventDetail['type'] = EventDetail['type']> = Origin & {
  readonly key: string;
  /** Addresses the key with `from: 'ref'`. Missing if the call was refused before its key or its scope was known. */
  readonly ref?: string;
} & Extract<EventDetail, { type: Type }>;
