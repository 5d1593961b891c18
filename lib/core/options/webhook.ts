import { IdempotencyConfigError } from './config.error.js';
import type { IdempotentOptions, Selector } from './options.js';
import { merge } from './settings.js';

/**
 * Options of `@IdempotentWebhook()`. It has defaults of its own, which you can override: `header`,
 * `scope` and `fingerprint` are `false`, `required` is `true`, `ttl` is `'7d'`, and only 2xx
 * statuses are `cacheable`.
 */
export interface WebhookOptions extends IdempotentOptions {
  /** Required. Where the event's id is, such as `'body.id'`. */
  key: string | Selector;
  /**
   * Required. A name that only this endpoint uses. If two endpoints share a name, each skips the
   * events that the other has handled.
   */
  process: string;
}

const WEBHOOK = Symbol('webhook');

const DEFAULTS: IdempotentOptions = {
  // A sender signs each delivery afresh, and may change its body.
  header: false,
  scope: false,
  fingerprint: false,
  required: true,
  // Senders retry for about three days.
  ttl: '7d',
  // A sender retries after any other status, as when an event arrives before its order.
  cacheable: (status) => status >= 200 && status < 300,
};

/**
 * The options of `@IdempotentWebhook()`, for `middleware()` and `fastify()`.
 *
 * @example
 * ```ts
 * app.post('/stripe', verify, idempotency.middleware(webhook({ key: 'body.id', process: 'stripe' })), receive);
 * ```
 */
export function webhook(options: WebhookOptions): IdempotentOptions {
  for (const option of ['key', 'process'] as const) {
    if ((options as Partial<WebhookOptions> | undefined)?.[option] !== undefined) continue;
    const fix = "A webhook needs both, such as { key: 'body.id', process: 'stripe' }.";
    throw new IdempotencyConfigError('INVALID_OPTION', { option, value: undefined, fix });
  }
  return { ...merge([DEFAULTS, options]), [WEBHOOK]: true } as IdempotentOptions;
}

export function isWebhook(layers: readonly IdempotentOptions[]): boolean {
  return layers.some((layer) => WEBHOOK in layer);
}
