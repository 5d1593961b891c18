import type { Attempt, IdempotencyStore } from 'nestjs-idempotency';
import type { Result } from './settings.js';

/** What an app does on one kind of store. */
export interface Work {
  store: IdempotencyStore;
  /** For `@Idempotent()`. */
  options: { transactional?: true };
  /** Has the effect, and gives what the handler returns. */
  perform(result: Result, attempt: Attempt): Promise<unknown>;
}
