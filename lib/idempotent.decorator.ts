import { UseInterceptors } from '@nestjs/common';
import { misuse } from './errors.js';
import { declare, SKIP } from './nest/discovery/declarations.js';
import { CallInterceptor } from './nest/interceptors.js';
import type { Method } from './nest/internals/metadata.js';
import { injectRegistry, wrapMethod } from './nest/method-wrapper.js';
import type { IdempotentOptions } from './options/options.js';
import { webhook, type WebhookOptions } from './options/webhook.js';

/**
 * Makes a route, a message handler, a mutation or an async method take effect once per key.
 * On a class it covers the routes, message handlers and mutations, inherited ones too.
 * Subclasses inherit it. Rebinding a handler, as with `this.create = this.create.bind(this)`, stops
 * the boot. If a helper does that in a request-scoped controller, a message handler runs unprotected.
 *
 * - **A route** counts as done once it has begun a `cacheable` response, so do the work first. With
 *   `@Res()` and timeout middleware, make the handler async and await its work. `IdempotencyInterceptor`
 *   has the details.
 * - **A message handler** runs on after a timeout interceptor has fired, and its result is recorded.
 *   An event that is waiting for its key or the store at that moment still runs later. If a request
 *   has a key, a stream of replies is sent once it has completed, except on bidirectional gRPC. In a
 *   refusal's reply, `retryAfter` is in seconds.
 * - **A mutation** has one result for each `idempotencyKey` argument, under any alias. With a key
 *   from the header, each alias has its own. Guards and interceptors run on a retry, and response
 *   headers are not replayed. A refusal's `extensions` have `code`, `status`, `retryable`, and
 *   `retryAfter` in seconds.
 * - **A provider's method** must be called on an instance that Nest provides. A decorator above this
 *   one is part of the work: if it fails after the method has returned, the key is freed. Set
 *   `transactional: false` if that decorator cannot undo the work.
 *
 * @example
 * ```ts
 * @Post('orders')
 * @Idempotent({ required: true, ttl: '1h' })
 * create(@Body() order: Order) {}
 * ```
 */
export function Idempotent(options: IdempotentOptions = {}): MethodDecorator & ClassDecorator {
  return (target: object, name?: string | symbol, descriptor?: PropertyDescriptor): void => {
    if (name === undefined) {
      declare(options, (target as { prototype: object }).prototype);
      injectRegistry((target as { prototype: object }).prototype);
      UseInterceptors(CallInterceptor)(target as () => void);
      return;
    }
    if (
      typeof name !== 'string' ||
      typeof target === 'function' ||
      typeof descriptor?.value !== 'function'
    ) {
      throw misuse(
        `@Idempotent() is on ${String(name)}. Put it on a class or on a named instance method.`,
      );
    }
    declare(options, target, name);
    injectRegistry(target);
    descriptor.value = wrapMethod(target, name, descriptor.value as Method);
    UseInterceptors(CallInterceptor)(target, name, descriptor);
  };
}

/**
 * `@Idempotent()` for a webhook: the event's id is the key, and a delivery that was handled always
 * gets a 2xx. Verify the signature in a guard, which runs before the key is looked up.
 *
 * A sender may disable an endpoint that answers 410, so the library sends none here:
 *
 * - If the event was handled but its response was not kept, or its work was undone, a delivery gets an
 *   empty 200 (`[accepted]` for Adyen). It still counts as a refusal in events and metrics.
 * - If an attempt died, the handler runs again. Under `onAbandoned: 'reject'`, deliveries get a 500
 *   until you settle the key.
 * - While the first delivery runs, another gets a 409, or a 503 if the sender is SNS.
 *
 * A failure that you make `cacheable` is final too. If timeout middleware has answered and the handler
 * then sends nothing, the event runs again. The module's `tenant` applies, but no tenant ids or
 * credentials are compared by default.
 *
 * @example
 * ```ts
 * @Post('stripe')
 * @UseGuards(StripeSignature)
 * @IdempotentWebhook({ sender: 'stripe' })
 * receive(@Body() event: Stripe.Event) {}
 * ```
 */
export function IdempotentWebhook(options: WebhookOptions): MethodDecorator {
  return Idempotent(webhook(options));
}

/**
 * Leaves a handler or a class out of `routes: 'all'`, or out of its class's `@Idempotent()`.
 *
 * @example
 * ```ts
 * @Post('search')
 * @SkipIdempotency()
 * search(@Body() query: Query) {}
 * ```
 */
export function SkipIdempotency(): MethodDecorator & ClassDecorator {
  return (target: object, name?: string | symbol): void => {
    if (name === undefined) declare(SKIP, (target as { prototype: object }).prototype);
    else declare(SKIP, target, String(name));
  };
}
