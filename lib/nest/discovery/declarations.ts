import type { IdempotentOptions } from '../../options/options.js';
import type { Class } from '../../codecs/codec.js';
import type { Method } from '../internals/metadata.js';

/** What a decorator said of a class or a method. */
export type Declaration = IdempotentOptions | typeof SKIP;

export const SKIP = Symbol('skip');

const DECLARATIONS = Symbol('idempotency declarations');
const ATTEMPT_INDEX = Symbol('idempotency attempt index');

/** A method as a class has it. `owner` is the prototype that defines it. */
export interface Member {
  readonly host: Class;
  readonly owner: object;
  readonly name: string;
}

export function declare(declaration: Declaration, prototype: object, name = 'constructor'): void {
  Reflect.defineMetadata(
    DECLARATIONS,
    [...declaredOn(prototype, name), declaration],
    prototype,
    name,
  );
}

export function declaredOn(prototype: object, name = 'constructor'): Declaration[] {
  return (Reflect.getOwnMetadata(DECLARATIONS, prototype, name) ?? []) as Declaration[];
}

/** Declarations from the furthest base class to `prototype`. Without a name, those of the classes. */
export function inheritedBy(prototype: object, name?: string): Declaration[] {
  return chainOf(prototype)
    .reverse()
    .flatMap((link) => declaredOn(link, name));
}

/** The options that no later `@SkipIdempotency()` cancels. */
export function layersOf(declarations: Declaration[]): IdempotentOptions[] {
  return declarations.slice(declarations.lastIndexOf(SKIP) + 1) as IdempotentOptions[];
}

export function declareAttemptIndex(prototype: object, name: string, index: number): void {
  Reflect.defineMetadata(ATTEMPT_INDEX, index, prototype, name);
}

export function attemptIndexOf({ owner, name }: Omit<Member, 'host'>): number | undefined {
  return Reflect.getOwnMetadata(ATTEMPT_INDEX, owner, name) as number | undefined;
}

export function membersOf(host: Class): Member[] {
  const members = new Map<string, Member>();
  for (const owner of chainOf(host.prototype as object)) {
    for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
      if (name === 'constructor' || typeof value !== 'function' || members.has(name)) continue;
      members.set(name, { host, owner, name });
    }
  }
  return [...members.values()];
}

export function methodOf({ owner, name }: Member): Method {
  return Reflect.get(owner, name) as Method;
}

function chainOf(prototype: object): object[] {
  const base = Object.getPrototypeOf(prototype) as object | null;
  return base ? [prototype, ...chainOf(base)] : [];
}

/**
 * The library's own wrappers, by identity, since other decorators copy a method's metadata. One on
 * a route knows how many parameters its method declares.
 */
export const wrappers = new WeakMap<Method, { readonly routeParameters?: number }>();
