// The wrapper that `@Idempotent()` puts around a method. The decorator applies it, since BullMQ and the
// scheduler take hold of methods before any discovery could.
import { Inject } from '@nestjs/common';
import type { Class } from '../codecs/codec.js';
import { CallAttempt } from '../engine/attempt.js';
import { misuse } from '../errors.js';
import { attemptIndexOf } from './discovery/declarations.js';
import { HandlerRegistry, isMock } from './discovery/registry.js';
import {
  copyMethodMetadata,
  declaredParameterCount,
  readHiddenRequest,
  roleOf,
  type Method,
} from './internals/metadata.js';
import { callMethod, DecoratedCall } from './method.js';
import { enterHandler } from './method-entry.js';
import { RouteDriver } from './route-driver.js';

/** Nest prints this description if it cannot inject the property. */
export const REGISTRY = Symbol(
  '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module',
);

export type Injected = { [REGISTRY]?: HandlerRegistry };

/**
 * Our wrappers, by identity, since other decorators copy a method's metadata. The outermost one of a route
 * knows how many parameters its method declares.
 */
const wrappers = new WeakMap<Method, { readonly routeParameters?: number }>();

/** Has Nest give each instance of a class its own app's registry. */
export function injectRegistry(owner: object): void {
  if (Reflect.hasOwnMetadata(REGISTRY, owner)) return;
  Reflect.defineMetadata(REGISTRY, true, owner);
  Inject(HandlerRegistry)(owner, REGISTRY);
}

/**
 * On a provider's method, the wrapper is the whole protection. On a handler, an interceptor has made the
 * claim, and the wrapper only marks the end of the pipes and opens any transaction.
 */
export function wrapMethod(
  owner: object,
  name: string,
  method: Method,
  { isAboveDecorators = false } = {},
): Method {
  const wrapper: Method = function (...args) {
    const routeParameters = wrappers.get(wrapper)?.routeParameters;
    const isRoute = routeParameters !== undefined;
    const request = isRoute && readHiddenRequest(args);
    if (request) {
      RouteDriver.find(request)?.noteHandlerStarted();
      return enterHandler(this, name, method, args.slice(0, routeParameters));
    }

    const registry = (this as Injected | undefined)?.[REGISTRY];
    if (!registry) {
      // A unit test may call a handler by hand. A provider's method must not silently run unprotected.
      const isHandler = isRoute || roleOf(Reflect.get(owner, name) as Method, true) !== 'method';
      if (isHandler) return enterHandler(this, name, method, args);
      return Promise.reject(notInjected(`${owner.constructor.name}.${name}`));
    }
    if (isMock(registry)) return method.apply(this, addMissingAttempt(args, owner, name));

    const handler = registry.findMethod({ host: this.constructor as Class, owner, name });
    if (handler?.origin.source !== 'method') return enterHandler(this, name, method, args);
    return isAboveDecorators
      ? DecoratedCall.run(handler, method.bind(this), args)
      : callMethod(registry, handler, method.bind(this), args);
  };
  wrappers.set(wrapper, {});
  return copyMethodMetadata(wrapper, method);
}

/** Adds a second wrapper if the app's decorators have wrapped our first. */
export function wrapOutermost(holder: object, name: string): Method {
  const method = Reflect.get(holder, name) as Method;
  if (wrappers.has(method)) return method;
  const wrapper = wrapMethod(holder, name, method, { isAboveDecorators: true });
  Object.defineProperty(holder, name, { value: wrapper });
  return wrapper;
}

/** Has a route's outermost wrapper take the hidden parameter off. */
export function wrapRoute(holder: object, name: string): void {
  const routeParameters = declaredParameterCount(holder.constructor, name);
  wrappers.set(wrapOutermost(holder, name), { routeParameters });
}

/** A unit test may pass an attempt of its own. */
function addMissingAttempt(args: unknown[], owner: object, name: string): unknown[] {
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
