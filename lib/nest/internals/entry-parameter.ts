// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
//
// Pipes run inside the innermost interceptor, which cannot tell their errors from the handler's.
// Only the method's wrapper knows that the handler was entered, and it needs to know for which
// request. So Nest is told to pass the request as one more parameter, which the wrapper takes off.
import { NEST, PARAMETER, parametersOf } from './metadata.js';

/** Far past any real parameter, so that no call by the app itself is taken for Nest's. */
const INDEX = 31;
const ENTRY = `${PARAMETER.request}:${INDEX}`;

export function addEntryParameter(host: object, name: string): void {
  const parameters = { ...parametersOf(host, name), [ENTRY]: { index: INDEX, pipes: [] } };
  Reflect.defineMetadata(NEST.parameters, parameters, host, name);
}

/** A subclass that overrides the method inherits the parameter. */
export function hasEntryParameter(host: object, name: string): boolean {
  return ENTRY in parametersOf(host, name);
}

export function declaredParameterCount(host: object, name: string): number {
  const indexes = Object.values(parametersOf(host, name)).map(({ index }) => index);
  return Math.max(-1, ...indexes.filter((index) => index !== INDEX)) + 1;
}

/** The request, if this is Nest calling a route. */
export function entryRequestIn(args: readonly unknown[]): object | undefined {
  return args.length === INDEX + 1 ? (args[INDEX] as object) : undefined;
}
