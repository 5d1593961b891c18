import type { Class } from '../../core/engine/values.js';
import { membersOf, type Member } from '../discovery/declarations.js';
import { copyMethodMetadata, NEST, PARAMETER, parametersOf, type Method } from './metadata.js';
import { Exchange } from '../route-driver.js';

/** Far past any real parameter, so that no call by the app itself is taken for Nest's. */
const INDEX = 31;
const MARKER = `${PARAMETER.request}:${INDEX}`;

const wrappers = new WeakSet<Method>();

/**
 * Pipes run inside the innermost interceptor, which cannot tell their errors from the handler's.
 * So the method gets a wrapper, and the wrapper gets the request as one more parameter.
 */
export function markEntry({ owner, name }: Member): void {
  const parameters = parametersOf(owner.constructor, name);
  const marked = { ...parameters, [MARKER]: { index: INDEX, pipes: [] } };
  Reflect.defineMetadata(NEST.parameters, marked, owner.constructor, name);
  wrap(owner, name);
}

/** An override inherits the parameter, and so does a bound copy on the instance. Neither may see it. */
export function hideMarker(host: Class, controller: object): void {
  for (const { owner, name } of membersOf(host)) {
    if (!(MARKER in parametersOf(host, name))) continue;
    wrap(owner, name);
    if (Object.hasOwn(controller, name)) wrap(controller, name);
  }
}

function wrap(holder: object, name: string): void {
  const method = Reflect.get(holder, name) as Method;
  if (wrappers.has(method)) return;
  const declared = Object.values(parametersOf(holder.constructor, name))
    .map(({ index }) => index)
    .filter((index) => index !== INDEX);
  const count = Math.max(-1, ...declared) + 1;

  const wrapper: Method = function (...args) {
    if (args.length !== INDEX + 1) return method.apply(this, args);
    const routeRun = Exchange.of(args[INDEX])?.routeRun;
    if (routeRun) routeRun.entered = true;
    return method.apply(this, args.slice(0, count));
  };
  wrappers.add(wrapper);
  Object.defineProperty(holder, name, { value: copyMethodMetadata(wrapper, method) });
}
