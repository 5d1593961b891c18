import { QuietLog } from '../events/quiet-log.js';
import { IdempotencyConfigError } from '../options/config.error.js';
import type { IdempotencyStore, StoreWarning } from './store.js';
import { settlesWithin } from './timers.js';

/** A store that is down must not hold up the boot, or the first calls, for longer than this. */
const LONGEST_WAIT = 2000;

/** What a store says of its own set-up, which is asked once. */
export class StoreCheck {
  /** Set while calls should wait for the answer. */
  pending?: Promise<void>;
  /** Why work could run twice on this store. It stops the boot, or if it comes later, every call. */
  fault?: IdempotencyConfigError;

  constructor(
    private readonly store: IdempotencyStore,
    private readonly log: QuietLog,
  ) {}

  start(storeTimeout: number): void {
    const answer = this.store.check?.().then(
      (warnings) => warnings.forEach((warning) => this.note(warning)),
      () => undefined,
    );
    if (!answer) return;
    this.pending = settlesWithin(answer, Math.min(storeTimeout, LONGEST_WAIT)).then(
      () => (this.pending = undefined),
    );
  }

  private note({ message, mayRunTwice }: StoreWarning): void {
    if (!mayRunTwice) return this.log.warnOnce(message);
    const value = Symbol('not safe');
    this.fault = new IdempotencyConfigError('INVALID_OPTION', {
      option: 'store',
      value,
      fix: message,
    });
    this.log.error('check', this.fault.message);
  }
}
