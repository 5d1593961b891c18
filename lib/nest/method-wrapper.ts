import { Inject } from '@nestjs/common';
import { CallAttempt, type Attempt } from '../core/engine/attempt.js';
import { misuse } from '../core/errors.js';
import type { Class } from '../core/engine/values.js';
import { attemptIndexOf, ownWrappers } from './discovery/declarations.js';
import { acceptKey, select, type Handler } from '../core/identity/selectors.js';
import { copyMethodMetadata, roleOf, type Method } from './internals/metadata.js';
import { HandlerRegistry } from './discovery/registry.js';
import { consumerCall } from '../core/identity/consumer-call.js';

/** Nest prints this description if it cannot inject the property. */
export const REGISTRY = Symbol(
  '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module',
);

export type Injected = { [REGISTRY]?: HandlerRegistry };

/**
 * Wraps a method when it is decorated, since BullMQ and the scheduler take hold of methods before
 * any discovery could. Each instance is injected with its own app's registry.
 */
export function wrapMethod(owner: object, name: string, method: Method): Method {
  if (!Reflect.hasOwnMetadata(REGISTRY, owner)) {
    Reflect.defineMetadata(REGISTRY, true, owner);
    Inject(HandlerRegistry)(owner, REGISTRY);
  }

  const wrapper: Method = function (...args) {
    const registry = (this as Injected | undefined)?.[REGISTRY];
    if (!registry) {
      // An interceptor protects a handler, which a unit test may build and call by hand.
      if (roleOf(Reflect.get(owner, name) as Method, true) !== 'method') {
        return method.apply(this, args);
      }
      return Promise.reject(notInjected(`${owner.constructor.name}.${name}`));
    }
    const handler = registry.findMethod({ host: this.constructor as Class, owner, name });
    if (handler?.origin.source !== 'method') return method.apply(this, args);
    return callMethod(handler, args, (given) => method.apply(this, given));
  };
  ownWrappers.add(wrapper);
  return copyMethodMetadata(wrapper, method);
}

async function callMethod(
  handler: Handler,
  args: unknown[],
  invoke: (args: unknown[]) => unknown,
): Promise<unknown> {
  const { settings, runtime, member } = handler;
  const attemptIndex = attemptIndexOf(member);
  const operation = (attempt: Attempt): unknown =>
    invoke(
      attemptIndex === undefined ? args : Object.assign([...args], { [attemptIndex]: attempt }),
    );

  const key = settings.enabled
    ? acceptKey(handler, settings.key && select(settings.key, args))
    : undefined;
  if (key === undefined) return operation(new CallAttempt());
  const call = consumerCall(
    handler,
    key,
    args,
    args.filter((_, index) => index !== attemptIndex),
  );
  return (await runtime.executor.execute(call, operation, { type: settings.type })).value;
}

function notInjected(name: string): Error {
  return misuse(
    `${name} is @Idempotent(), but was not called on an instance that Nest provides. ` +
      'Inject the class rather than use new, and do not take the method off its object.',
  );
}
