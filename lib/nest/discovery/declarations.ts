// What the library's decorators have said of the app's classes. It is read once the app boots.
import { MetadataScanner } from '@nestjs/core';
import type { Class } from '../../codecs/codec.js';
import type { IdempotentOptions } from '../../options/options.js';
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
  return prototypeChain(prototype)
    .reverse()
    .flatMap((link) => declaredOn(link, name));
}

/** The options that no later `@SkipIdempotency()` cancels. */
export function optionLayersOf(declarations: Declaration[]): IdempotentOptions[] {
  return declarations.slice(declarations.lastIndexOf(SKIP) + 1) as IdempotentOptions[];
}

export function declareAttemptIndex(prototype: object, name: string, index: number): void {
  Reflect.defineMetadata(ATTEMPT_INDEX, index, prototype, name);
}

export function attemptIndexOf({ owner, name }: Omit<Member, 'host'>): number | undefined {
  return Reflect.getOwnMetadata(ATTEMPT_INDEX, owner, name) as number | undefined;
}

/** The methods of a class, inherited ones too. */
export function listMembers(host: Class): Member[] {
  const prototype = host.prototype as object;
  const chain = prototypeChain(prototype);
  return new MetadataScanner().getAllMethodNames(prototype).flatMap((name) => {
    const owner = chain.find((link) => Object.hasOwn(link, name));
    return owner ? [{ host, owner, name }] : [];
  });
}

export function methodOf({ owner, name }: Member): Method {
  return Reflect.get(owner, name) as Method;
}

function prototypeChain(prototype: object): object[] {
  const base = Object.getPrototypeOf(prototype) as object | null;
  return base ? [prototype, ...prototypeChain(base)] : [];
}
