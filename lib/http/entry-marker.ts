import { methodOf, type Member } from '../handlers/declarations.js';
import {
  disguise,
  metadata,
  NEST,
  PARAMETER,
  parametersOf,
  type Method,
} from '../handlers/nest-metadata.js';
import { Exchange } from './exchange.js';

const MARKED = Symbol('idempotency entry marker');

/**
 * Pipes run inside the innermost interceptor, which cannot tell their errors from the handler's.
 * So the method gets a wrapper, and the wrapper gets the request as one more parameter.
 */
export function markEntry(member: Member): void {
  const { owner, name } = member;
  if (Reflect.hasOwnMetadata(MARKED, owner, name)) return;
  Reflect.defineMetadata(MARKED, true, owner, name);

  const method = methodOf(member);
  const parameters = parametersOf(owner.constructor, name);
  const declared =
    (metadata('design:paramtypes', owner, name) as unknown[] | undefined)?.length ?? 0;
  const index = Math.max(
    method.length,
    declared,
    ...Object.values(parameters).map((parameter) => parameter.index + 1),
  );
  const request = { [`${PARAMETER.request}:${index}`]: { index, pipes: [] } };
  Reflect.defineMetadata(NEST.parameters, { ...parameters, ...request }, owner.constructor, name);

  const wrapper: Method = function (...args) {
    const routeRun = args.length > index ? Exchange.of(args.pop())?.routeRun : undefined;
    if (routeRun) routeRun.entered = true;
    return method.apply(this, args);
  };
  Object.defineProperty(owner, name, { value: disguise(wrapper, method) });
}
