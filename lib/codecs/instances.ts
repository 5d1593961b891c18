import { types } from 'node:util';
import { isPlainObject } from '../identity/fingerprint.js';
import type { Class } from './codec.js';

/** The first instance of a class, at any depth, that `matches`. Dates, bytes, maps and sets are data. */
export function findInstance(
  root: unknown,
  matches: (instance: object) => boolean,
): object | undefined {
  if (typeof root !== 'object' || root === null) return undefined;
  // A Set visits what is added while it is iterated, each value once, so cycles end.
  const values = new Set<object>([root]);
  for (const value of values) {
    if (types.isDate(value) || types.isUint8Array(value)) continue;
    if (!isCollection(value) && !isPlainObject(value) && matches(value)) return value;
    for (const member of isCollection(value)
      ? value
      : readFields(value).map(([, field]) => field)) {
      if (typeof member === 'object' && member !== null) values.add(member);
    }
  }
  return undefined;
}

export function isCollection(value: unknown): value is Iterable<unknown> {
  return Array.isArray(value) || types.isMap(value) || types.isSet(value);
}

/** As `Object.entries`, but skips a getter that throws, as an entity's may if a relation is not loaded. */
export function readFields(value: object): [string, unknown][] {
  const fields: [string, unknown][] = [];
  for (const name of Object.keys(value)) {
    try {
      fields.push([name, (value as Record<string, unknown>)[name]]);
    } catch {
      // The first caller could not read it either.
    }
  }
  return fields;
}

/** Not `instanceof`: a subclass may hide fields that its parent shows. */
export function isExactly(instance: object, named: Class | undefined): boolean {
  return named !== undefined && Object.getPrototypeOf(instance) === named.prototype;
}

/** Only the name: an error's message tends to quote the data. */
export function classNameOf(instance: unknown): string {
  const prototype = (Object.getPrototypeOf(Object(instance)) ?? Object.prototype) as object;
  // A bundler renames a class, as it does Prisma's Decimal, and leaves its tag alone.
  const tag: unknown = Object.getOwnPropertyDescriptor(prototype, Symbol.toStringTag)?.value;
  if (typeof tag === 'string') return tag;
  return (prototype as { constructor?: Class }).constructor?.name || 'an unnamed class';
}
