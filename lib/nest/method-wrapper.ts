import { Inject } from '@nestjs/common';
import { CallAttempt } from '../engine/attempt.js';
import type { Class } from '../codecs/codec.js';
import { misuse } from '../errors.js';
import { callDecorators } from './app-decorators.js';
import { withDelivered } from './delivered.js';
import { HandlerRegistry, isMock } from './discovery/registry.js';
import { attemptIndexOf, wrappers } from './discovery/declarations.js';
import { enterHandler } from './handler-entry.js';
import { declaredParameterCount, entryRequestIn } from './internals/entry-parameter.js';
import { copyMethodMetadata, roleOf, type Method } from './internals/metadata.js';
import { callMethod } from './method.js';
import { RouteDriver } from './route-driver.js';

/** Nest prints this description if it cannot inject the property. */
export const REGISTRY = Symbol(
  '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module',
);

export type Injected = { [REGISTRY]?: HandlerRegistry };

/** Has Nest give each instance of a class its own app's registry. */
export function injectRegistry(owner: object): void {
  if (Reflect.hasOwnMetadata(REGISTRY, owner)) return;
  Reflect.defineMetadata(REGISTRY, true, owner);
  Inject(HandlerRegistry)(owner, REGISTRY);
}

/**
 * The one wrapper of a protected method. On a handler it runs after the pipes, and opens any
 * transaction. On a provider's method, which no interceptor reaches, it is the whole protection. The decorator
 * applies it, since BullMQ and the scheduler take hold of methods before any discovery could.
 */
export function wrapMethod(owner: object, name: string, method: Method, isAdded = false): Method {
  const wrapper: Method = function (...args) {
    const count = wrappers.get(wrapper)?.routeParameters;
    const request = count === undefined ? undefined : entryRequestIn(args);
    if (request) {
      const driver = RouteDriver.of(request);
      if (driver) driver.hasHandlerStarted = true;
      return enterHandler(this, name, method, args.slice(0, count));
    }
    const registry = (this as Injected | undefined)?.[REGISTRY];
    if (registry && isMock(registry)) return method.apply(this, withAnAttempt(args, owner, name));
    const handler = registry?.findMethod({ host: this.constructor as Class, owner, name });
    if (registry && handler?.origin.source === 'method') {
      if (isAdded) return callDecorators(handler, method.bind(this), args);
      return withDelivered(handler, (delivered) =>
        callMethod(registry, handler, method.bind(this), args, delivered),
      );
    }
    // An interceptor protects every other kind of handler, which a unit test may also call by hand.
    const isHandler =
      registry ??
      (count !== undefined || roleOf(Reflect.get(owner, name) as Method, true) !== 'method');
    if (isHandler) return enterHandler(this, name, method, args);
    return Promise.reject(notInjected(`${owner.constructor.name}.${name}`));
  };
  wrappers.set(wrapper, {});
  return copyMethodMetadata(wrapper, method);
}

/** Makes sure that the outermost wrapper of a handler is ours. */
export function wrapOutermost(holder: object, name: string): Method {
  const method = Reflect.get(holder, name) as Method;
  if (wrappers.has(method)) return method;
  const wrapper = wrapMethod(holder, name, method, true);
  Object.defineProperty(holder, name, { value: wrapper });
  return wrapper;
}

/** A route's wrapper also takes the entry parameter off. */
export function wrapRoute(holder: object, name: string): void {
  const routeParameters = declaredParameterCount(holder.constructor, name);
  wrappers.set(wrapOutermost(holder, name), { routeParameters });
}

/** A unit test may pass an attempt of its own. */
function withAnAttempt(args: unknown[], owner: object, name: string): unknown[] {
  const index = attemptIndexOf({ owner, name });
  if (index === undefined || args[index] !== undefined) return args;
  return Object.assign([...args], { [index]: new CallAttempt() });
}

function notInjected(name: string): Error {
  return misuse(
    `${name} is @Idempotent(), but was not called on an instance that Nest provides. ` +
      'Inject the class rather than use new, and do not take the method off its object.',
  );
}
