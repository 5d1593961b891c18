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

/**
 * What failed, and what that means for the call:
 * - `claim`: it was refused, or under `onStoreError: 'proceed'` ran unprotected.
 * - `renew`: the work goes on. If no renewal succeeds for a whole `lease`, a retry may take the key over.
 * - `complete`: the work is done, and its result is not stored yet. The library keeps trying.
 * - `release`: the work failed, and its key is not free yet.
 * - `get`, `delete`, `outbox`: a key could not be read or removed, or the table of follow-ups could not be used.
 * - `encode`: the caller got its result, but retries are refused.
 * - `decode`: a stored result cannot be read, so the retry was refused.
 */
export type FailedOperation =
  'claim' | 'renew' | 'complete' | 'release' | 'get' | 'delete' | 'outbox' | 'encode' | 'decode';

/**
 * One entry of `IdempotencyService.events$`. `IdempotencyEvent<'hit'>` narrows it to a type.
 *
 * - `miss`: the call got its key, so the work runs. `takeover` follows if an earlier attempt had died.
 * - `hit`: a stored result was replayed.
 * - `contention`: a duplicate arrived while the first call ran.
 * - `mismatch`: a key was reused for a different request.
 * - `rejected`: a caller was refused with `code`, or a message will not be handled. Another event may come first.
 *   A message that is held for later is not rejected.
 * - `complete`: the work is done. `kept` is false if its result could not be stored.
 * - `skip` or `release`: the key was freed, because the status was not `cacheable`, or because the work failed.
 * - `lease-lost`: an attempt lost its lease, or an interceptor failed after it, so that its outcome is unknown.
 * - `undone`: no retry may run, and the key's steps are being undone.
 * - `no-return`: half-done work cannot be undone, since `step` has no `undo`. Somebody has to settle it.
 * - `follow-up-due`, `follow-up-done`, `follow-up-failed`: a try of a follow-up began, succeeded or threw.
 * - `follow-up-overdue`: a follow-up is over five minutes late. This repeats.
 * - `error`: a store call or a codec failed. It is the only event that a step emits, and the only one of a service
 *   call that is refused because the store has failed.
 *
 * `duration` is the attempt's time, and `storeTime` that of one store call, in milliseconds.
 */
export type IdempotencyEvent<Type extends EventDetail['type'] = EventDetail['type']> = Origin & {
  /** The idempotency key, or its hash under `hashKey`. Empty if the call had no valid one. */
  readonly key: string;
  /** Addresses the key with `from: 'ref'`. Missing if the call was refused before its key or its scope was known. */
  readonly ref?: string;
} & Extract<EventDetail, { type: Type }>;
