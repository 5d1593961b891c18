import { types } from 'node:util';
import { Subject } from 'rxjs';
import type { IdempotencyOptions } from '../options/options.js';
import type { Call, Origin } from '../engine/call.js';
import { codeOf, isRefusal, type Refusal } from '../errors.js';
import { refOf } from '../identity/store-key.js';
import type { EventDetail, FailedOperation, IdempotencyEvent } from './events.js';
import type { QuietLog } from './quiet-log.js';

const METRICS_HOOKS = {
  hit: 'onCacheHit',
  miss: 'onCacheMiss',
  skip: 'onCacheSkip',
  contention: 'onLockContention',
  error: 'onError',
} as const;

/** For the log alone, since the refusal itself goes to a client, which can do none of this. */
const UNREADABLE_ADVICE =
  ' Give this instance the release, the codec and the encryption keys that wrote it, ' +
  "or encryption.plaintext: 'read' if it is not encrypted, and check that no other program uses the store's keys. " +
  'After forget(), a retry would run the work again.';

const FAILURES: Record<FailedOperation, string> = {
  claim: 'could not take its key in the store',
  renew: 'could not renew its lease, and is still running',
  complete: 'could not save its result yet',
  release: 'could not free its key yet',
  get: 'could not read its key',
  delete: 'could not remove its key',
  outbox: 'could not use the table of follow-ups',
  encode: 'could not keep a result, so its retries are refused',
  decode: 'could not read its stored result, so it was refused',
};

type Hooks = Pick<IdempotencyOptions, 'metrics' | 'onError'>;

/** Tells the app what happens: through `events$`, its hooks and the log. No method throws. */
export class EventHub {
  readonly events = new Subject<IdempotencyEvent>();
  /** A nested call's refusal is thrown on by each of its callers, but must be published only once. */
  private readonly reportedRefusals = new WeakSet<object>();
  private readonly reportedFailures = new WeakSet<object>();

  constructor(
    private readonly log: QuietLog,
    hooks: Hooks,
  ) {
    if (hooks.metrics ?? hooks.onError) {
      this.events.subscribe((event) => this.callHooks(hooks, event));
    }
  }

  /** Publishes an event about a call. Of a step, and of a call with no key, only errors are published. */
  emit(call: Call, detail: EventDetail): void {
    const isMinor = call.isStep || (call.isKeyless && detail.type !== 'rejected');
    if (!this.events.observed || (isMinor && detail.type !== 'error')) return;
    const ref = call.key ? refOf(call.parentKey ?? call.storeKey) : undefined;
    this.events.next({ ...detail, ...call.origin, key: call.key, ref });
  }

  /** Logs and publishes a failed store call, or a record that could not be written or read. */
  error(call: Call, operation: FailedOperation, thrown: unknown): void {
    const cause = asError(thrown);
    this.reportedFailures.add(cause);
    const advice = codeOf(cause) === 'IDEMPOTENCY_RECORD_UNREADABLE' ? UNREADABLE_ADVICE : '';
    this.log.error(
      operation,
      `A call of ${call.origin.process} ${FAILURES[operation]}: ${cause.message || cause.name}${advice}`,
    );
    this.emit(call, { type: 'error', operation, cause });
  }

  /** Publishes `rejected` for an error that a caller is about to get, if it is a refusal. */
  refused(error: unknown, origin: Origin, call?: Call): void {
    if (!isRefusal(error) || this.reportedRefusals.has(error)) return;
    // The failure has had its `error` event. A loop of service calls would report an outage twice.
    if (origin.source === 'service' && this.isStoreFailure(error)) return;
    if (call && error.code === 'IDEMPOTENCY_OUTCOME_UNKNOWN') this.logUnknownOutcome(call);
    this.rejected(error, origin, call);
  }

  /** Publishes `rejected` for any error, as when a message is given up because its selector threw. */
  rejected(error: unknown, origin: Origin, call?: Call): void {
    if (!this.events.observed) return;
    if (isRefusal(error)) this.reportedRefusals.add(error);
    const code = codeOf(error);
    if (call) this.emit(call, { type: 'rejected', code });
    else this.events.next({ type: 'rejected', code, ...origin, key: '' });
  }

  lost(message: string): void {
    this.log.loss(message);
  }

  noReturn(call: Call, step: string): void {
    this.log.loss(
      `Work of ${call.origin.process} is half done, and will not be undone, since its step ${JSON.stringify(step)} has no undo. ` +
        "Find it with list({ state: 'failed' }), and settle it with resolve().",
    );
    this.emit(call, { type: 'no-return', step });
  }

  /** For a mistake that shows only once the work has ended, when no caller may be there to get the error. */
  misused(error: Error): void {
    this.log.error(error.message, error.message);
  }

  readonly warnOnce = (message: string): void => this.log.warnOnce(message);

  /** Such a key needs a person, and the store does not say which route it was sent to. */
  private logUnknownOutcome({ origin, storeKey }: Call): void {
    this.log.error(
      'unknown outcome',
      `A retry of ${origin.route ?? origin.process} was refused, because an earlier attempt was interrupted. ` +
        'Find out whether its work happened, and settle the key with resolve() or forget(). ' +
        `Its ref is ${refOf(storeKey)} (pass from: 'ref'), and list({ state: 'abandoned' }) gives any others.`,
    );
  }

  /** The code alone does not tell: a call that is refused at shutdown has it too. */
  private isStoreFailure({ code, cause }: Refusal): boolean {
    if (code !== 'IDEMPOTENCY_STORE_UNAVAILABLE') return false;
    return !isError(cause) || this.reportedFailures.has(cause);
  }

  private callHooks({ metrics, onError }: Hooks, event: IdempotencyEvent): void {
    if (metrics && event.type in METRICS_HOOKS) {
      const name = METRICS_HOOKS[event.type as keyof typeof METRICS_HOOKS];
      this.callHook(`metrics.${name}`, () => metrics[name]?.(event as never));
    }
    if (onError && event.type === 'error') {
      this.callHook('onError', () => onError(event.cause, event));
    }
  }

  /** A hook that throws or rejects is logged, and never fails the call. */
  private callHook(name: string, hook: () => unknown): void {
    new Promise((resolve) => resolve(hook())).catch((error: unknown) => {
      this.log.error(name, `The hook ${name} threw: ${asError(error).message}`);
    });
  }
}

function isError(thrown: unknown): thrown is Error {
  return thrown instanceof Error || types.isNativeError(thrown);
}

function asError(thrown: unknown): Error {
  if (isError(thrown)) return thrown;
  return new Error(typeof thrown === 'string' ? thrown : 'The thrown value is not an Error.');
}
