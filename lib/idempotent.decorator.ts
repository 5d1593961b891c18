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
