import type { KeyState } from '../engine/store.js';
import type { LookupOptions } from './options.js';

/** Options of `IdempotencyService.list`. A filter that is left out matches every key. */
export interface ListOptions {
  /**
   * Only the keys in this state.
   * @default every state
   */
  state?: KeyState;
  /**
   * Only this operation's keys. A key that a route took from its header belongs to none.
   * @default every process
   */
  process?: string;
  /**
   * `'header'` gives only the keys that routes took from their header.
   * @default keys from anywhere
   */
  from?: 'header';
  /**
   * Only this caller's keys, or with `false` those that have no scope. `undefined` is refused.
   * @default every scope
   */
  scope?: unknown;
  /**
   * Only this tenant's keys, or with `false` those that have no tenant. `undefined` is refused.
   * @default every tenant, whatever the module's `tenant` gives
   */
  tenant?: unknown;
}

/** Options of `IdempotencyService.resolve`. */
export interface ResolveOptions extends LookupOptions {
  /**
   * For a key from a header that the store does not have: the only route on which it replays, such as
   * `'POST /orders'`. Write the path as it is declared, or as the client sends it.
   * @default none, which is refused for such a key
   */
  route?: string;
}

/** Options of `IdempotencyService.forget`. */
export interface ForgetOptions extends LookupOptions {
  /**
   * Removes the key only if it is in this state. The key is checked and removed in one step.
   * @default any state
   */
  ifState?: KeyState;
  /**
   * Keeps the finished steps, so that the next run skips them.
   * @default false
   */
  keepSteps?: boolean;
}
