// Keeps a response body, or a follow-up's data, out of what drivers and ORMs throw and log.
import { inspect } from 'node:util';
import { layersOf } from './error-layers.js';

const GAP = '…';

/** Where PostgreSQL quotes a row, a parameter or a statement. */
const QUOTING_FIELDS = ['detail', 'where', 'internalQuery'];

/** Bytes in hexadecimal, which may be cut short, and a line that lists values or repeats the server's detail. */
const QUOTES = /(?:\bx'|\\x|\b0x)[\da-f]+'?|\b(?:params|parameters|detail):.*/gi;

/** A text of this length could be an error code. */
const CODE_LENGTH = 5;

const CONCEALED = { toJSON: (): string => GAP, [inspect.custom]: (): string => GAP };

/** The same bytes, which a query log cannot print as JSON or with `inspect`. */
export function conceal(record: Buffer): Buffer {
  return Object.assign(record.subarray(), CONCEALED);
}

/**
 * Takes a statement's values out of its error. The error is changed in place, and keeps its class and
 * its codes, by which an app knows a deadlock. `secrets` are needed if the statement had them as parameters.
 */
export function redact(error: unknown, secrets: Buffer[] = []): unknown {
  const copies = secrets
    .flatMap((each) => [
      each.toString(),
      each.toString('hex'),
      each.toString('base64'),
      each.join(),
    ])
    .filter((copy) => copy.length > CODE_LENGTH)
    // One secret may be part of another, which would no longer be found once that part was gone.
    .sort((a, b) => b.length - a.length);
  const clean = (text: string): string =>
    copies.reduce((rest, copy) => rest.replaceAll(copy, GAP), text).replace(QUOTES, GAP);

  const layers = new Set<unknown>(layersOf(error));
  for (const layer of layers as Set<Record<string, unknown>>) {
    for (const field of Object.getOwnPropertyNames(layer)) {
      const value = layer[field];
      // Each library has its own name for the parameters, so no object stays but a wrapped error.
      const isData = typeof value === 'object' && value !== null && !layers.has(value);
      if (isData || QUOTING_FIELDS.includes(field)) Reflect.deleteProperty(layer, field);
      else if (typeof value === 'string') Reflect.set(layer, field, clean(value));
    }
  }
  return error;
}
