import { types } from 'node:util';
import { Subject } from 'rxjs';
import { METRICS_HOOKS } from '../options/configuration.js';
import type { IdempotencyOptions } from '../options/options.js';
import type { Call, Origin } from '../engine/call.js';
import type { IdempotencyErrorCode } from '../errors.js';
import { refOf } from '../identity/refs.js';
import type { EventDetail, FailedOperation, IdempotencyEvent, Reporter } from './events.js';
import type { QuietLog } from './quiet-log.js';

type Hooks = Pick<IdempotencyOptions, 'metrics' | 'onError'>;

/** The one event stream, and the hooks and the log that it feeds. */
export class EventHub implements Reporter {
  readonly events = new Subject<IdempotencyEvent>();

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
    this.log.error(
      operation,
      `${operation} failed for ${call.origin.process}: ${cause.message || cause.name}`,
    );
    this.emit?.(call, { type: 'error', operation, cause });
  }

  rejected(code: IdempotencyErrorCode, origin: Origin, key = ''): void {
    this.events.next({ type: 'rejected', code, ...origin, key });
  }

  readonly warnOnce = (message: string): void => this.log.warnOnce(message);

  private readonly publish = (call: Call, detail: EventDetail): void => {
    if (call.isStep && detail.type !== 'error') return;
    this.events.next({
      ...detail,
      ...call.origin,
      key: call.key,
      ref: refOf(call.parentKey ?? call.storeKey),
    });
  };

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

function asError(thrown: unknown): Error {
  if (thrown instanceof Error || types.isNativeError(thrown)) return thrown;
  return new Error(typeof thrown === 'string' ? thrown : 'Something that is no Error was thrown.');
}
