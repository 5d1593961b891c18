import { QuietLog } from '../events/quiet-log.js';
import { IdempotencyConfigError } from '../options/config.error.js';
import type { IdempotencyStore, StoreWarning } from './store.js';
import { Sleeper, settlesWithin } from '../time.js';

/** A store that is down must not hold up the boot, or the first calls, for longer than this. */
const LONGEST_WAIT = 2000;
/** For a store that was down, or not safe. */
const ASK_AGAIN_AFTER = 10_000;

/** What a store says of its own set-up, which is asked until it answers that it is safe. */
export class StoreCheck {
  /** Set while calls should wait for the answer. */
  pending?: Promise<void>;
  /** Why work could run twice on this store. It stops the boot, or if it comes later, every call. */
  fault?: IdempotencyConfigError;

  constructor(
    private readonly store: IdempotencyStore,
    private readonly log: QuietLog,
    private readonly sleeper: Sleeper,
  ) {}

  start(storeTimeout: number): void {
    if (!this.store.check) return;
    this.pending = settlesWithin(this.ask(), Math.min(storeTimeout, LONGEST_WAIT)).then(
      () => (this.pending = undefined),
    );
  }

  private async ask(): Promise<void> {
    const warnings = await this.store.check?.().catch(() => undefined);
    if (warnings) this.fault = undefined;
    warnings?.forEach((warning) => this.note(warning));
    if (warnings && !this.fault) return;
    const pause = this.sleeper.sleep(ASK_AGAIN_AFTER, { holdProcess: false });
    void pause.then((isDue) => (isDue ? this.ask() : undefined));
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
