import { SENDERS, type Sender, type WebhookSender } from '../identity/senders.js';
import { IdempotencyConfigError } from './config.error.js';
import { toMilliseconds } from './duration.js';
import type { IdempotentOptions, Selector } from './options.js';
import { merge } from './settings.js';

/**
 * Options of `@IdempotentWebhook()`, which needs a `sender` or a `key`. It has defaults of its own,
 * which you can override: `header`, `scope` and `fingerprint` are `false`, `required` is `true`, only
 * 2xx statuses are `cacheable`, and `ttl` is 35 days, or the module's if that is longer.
 */
export interface WebhookOptions extends IdempotentOptions {
  /**
   * Who posts the events. The library then knows where their id is, and which deliveries are
   * handshakes.
   * @default none, so `key` must say where the id is
   */
  sender?: WebhookSender;
  /**
   * Where the event's id is, such as `'body.id'`. Beside a `sender` it replaces that sender's id, and
   * is given the request with its body parsed.
   * @default where the `sender` puts it
   */
  key?: string | Selector;
  /**
   * A name that only this endpoint uses. If two endpoints share a name, each skips the events that
   * the other has handled.
   * @default the route's method and path
   */
  process?: string;
}

/** What `webhook()` notes on the options that it gives. */
export interface Webhook {
  readonly name?: WebhookSender;
  readonly sender?: Sender;
}

const WEBHOOK = Symbol('webhook');

type Layer = IdempotentOptions & { readonly [WEBHOOK]?: Webhook };

/** Stripe resends an event, and Adyen retries one, for 30 days. */
const LEAST_DEFAULT_TTL = toMilliseconds('35d');

const DEFAULTS: IdempotentOptions = {
  // A sender signs each delivery afresh, and may change its body.
  header: false,
  scope: false,
  fingerprint: false,
  required: true,
  // A sender retries after any other status, as when an event arrives before its order.
  cacheable: (status) => status >= 200 && status < 300,
};

/**
 * The options of `@IdempotentWebhook()`, for `middleware()` and `fastify()`.
 *
 * @example
 * ```ts
 * app.post('/stripe', verify, idempotency.middleware(webhook({ sender: 'stripe' })), receive);
 * ```
 */
export function webhook(options: WebhookOptions): IdempotentOptions {
  const { sender: name, ...own } = { ...options };
  if (name === undefined ? own.key === undefined : !Object.hasOwn(SENDERS, name)) {
    const fix =
      `A webhook needs a sender or a key. Write one of: ${Object.keys(SENDERS).join(', ')}. ` +
      "For any other, write where the event's id is, such as key: 'body.id'.";
    throw new IdempotencyConfigError('INVALID_OPTION', { option: 'sender', value: name, fix });
  }
  const sender = name && SENDERS[name];
  const layer: Layer = {
    ...merge([DEFAULTS, { key: sender?.id }, own]),
    [WEBHOOK]: { name, sender },
  };
  return layer;
}

export function findWebhook(layers: readonly Layer[]): Webhook | undefined {
  return layers.findLast((layer) => layer[WEBHOOK])?.[WEBHOOK];
}

/** Gives a webhook with no `ttl` its default, which depends on the options below its own. */
export function withWebhookTtl(module: IdempotentOptions, layers: readonly Layer[]): Layer[] {
  return layers.map((layer, index) => {
    if (!layer[WEBHOOK] || layer.ttl !== undefined) return layer;
    const { ttl = LEAST_DEFAULT_TTL } = merge([module, ...layers.slice(0, index)]);
    return { ...layer, ttl: Math.max(LEAST_DEFAULT_TTL, toMilliseconds(ttl)) };
  });
}
