import { types } from 'node:util';
import { Subject } from 'rxjs';
import type { IdempotencyOptions } from '../options/options.js';
import type { Call, Origin } from '../engine/call.js';
import { codeOf, isRefusal, type Refusal } from '../errors.js';
import { refOf } from '../identity/store-key.js';
import type { EventDetail, FailedOperation, IdempotencyEvent, Reporter } from './events.js';
import type { QuietLog } from './quiet-log.js';

const METRICS_HOOKS = {
  hit: 'onCacheHit',
  miss: 'onCacheMiss',
  skip: 'onCacheSkip',
  contention: 'onLockContention',
  error: 'onError',
} as const;

type Hooks = Pick<IdempotencyOptions, 'metrics' | 'onError'>;

/** The one event stream, and the hooks and the log that it feeds. */
export class EventHub implements Reporter {
  readonly events = new Subject<IdempotencyEvent>();
  /** A nested call's refusal travels up through its callers, and counts once. */
  private readonly reportedRefusals = new WeakSet<object>();
  private readonly reportedFailures = new WeakSet<object>();

  constructor(
    private readonly log: QuietLog,
    hooks: Hooks,
  ) {
    if (hooks.metrics ?? hooks.onError) this.events.subscribe((event) => this.feed(hooks, event));
  }

  get emit(): Reporter['emit'] {
    return this.events.observed ? this.publish : undefined;
  }

  error(call: Call, operation: FailedOperation, thrown: unknown): void {
    const cause = asError(thrown);
    this.reportedFailures.add(cause);
    this.log.error(
      operation,
      `${operation} failed for ${call.origin.process}: ${cause.message || cause.name}`,
    );
    this.emit?.(call, { type: 'error', operation, cause });
  }

  /** For an entry point whose caller gets `error`. Any error that is no refusal is passed over. */
  refused(error: unknown, origin: Origin, call?: Call): void {
    if (!isRefusal(error) || this.reportedRefusals.has(error)) return;
    // A service call's `error` event says it all, and a busy loop would report an outage twice over.
    if (origin.source === 'service' && this.isStoreFailure(error)) return;
    this.rejected(error, origin, call);
  }

  /** For any error, since a message is also given up when a selector cannot read it. */
  rejected(error: unknown, origin: Origin, call?: Call): void {
    if (!this.events.observed) return;
    if (isRefusal(error)) this.reportedRefusals.add(error);
    const code = codeOf(error);
    if (call) this.publish(call, { type: 'rejected', code });
    else this.events.next({ type: 'rejected', code, ...origin, key: '' });
  }

  readonly warnOnce = (message: string): void => this.log.warnOnce(message);

  private readonly publish = (call: Call, detail: EventDetail): void => {
    if (call.isStep && detail.type !== 'error') return;
    const ref = call.key ? refOf(call.parentKey ?? call.storeKey) : undefined;
    this.events.next({ ...detail, ...call.origin, key: call.key, ref });
  };

  /** At shutdown a call gets the same code, though no store call has failed. */
  private isStoreFailure({ code, cause }: Refusal): boolean {
    if (code !== 'IDEMPOTENCY_STORE_UNAVAILABLE') return false;
    return !isError(cause) || this.reportedFailures.has(cause);
  }

  private feed({ metrics, onError }: Hooks, event: IdempotencyEvent): void {
    if (metrics && event.type in METRICS_HOOKS) {
      const name = METRICS_HOOKS[event.type as keyof typeof METRICS_HOOKS];
      this.guard(`metrics.${name}`, () => metrics[name]?.(event as never));
    }
    if (onError && event.type === 'error') this.guard('onError', () => onError(event.cause, event));
  }

  private guard(name: string, hook: () => unknown): void {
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
  return new Error(typeof thrown === 'string' ? thrown : 'Something that is no Error was thrown.');
}
