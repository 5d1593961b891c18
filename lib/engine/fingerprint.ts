import { hash } from 'node:crypto';
import { types } from 'node:util';
import { misuse, refuse } from './errors.js';

const MAX_DEPTH = 200;

export function digest(data: string | Uint8Array): string {
  return hash('sha256', data, 'base64url');
}

/** SHA-256 over the parts. Stored records depend on every byte of this. */
export function fingerprintOf(...parts: unknown[]): string {
  return digest(parts.map((part) => canonical(part)).join('\n'));
}

/** JSON with sorted properties, extended so that values which JSON would confuse stay apart. */
export function canonical(value: unknown, depth = 0): string {
  switch (typeof value) {
    case 'string':
      return JSON.stringify(value);
    case 'bigint':
      return `${value}n`;
    case 'object':
      return value === null ? 'null' : canonicalObject(value, depth + 1);
    case 'number':
    case 'boolean':
    case 'undefined':
      return String(value);
    default:
      throw incomparable(typeof value);
  }
}

function canonicalObject(value: object, depth: number): string {
  if (depth > MAX_DEPTH) throw refuse.tooLarge(`is nested deeper than ${MAX_DEPTH} levels`);
  if (Array.isArray(value)) return `[${value.map((item) => canonical(item, depth)).join()}]`;
  if (ArrayBuffer.isView(value)) {
    return `Bytes(${digest(new Uint8Array(value.buffer, value.byteOffset, value.byteLength))})`;
  }

  const fields = value as Record<string, unknown>;
  if (typeof fields.toJSON === 'function') {
    return canonical((value as { toJSON(): unknown }).toJSON(), depth);
  }
  if (typeof fields.then === 'function') throw incomparable('promise');

  const names = Object.keys(fields).sort();
  if (names.length === 0 && !isPlainObject(value)) return canonicalCollection(value, depth);
  let text = '';
  for (const name of names) {
    if (fields[name] === undefined) continue;
    text += `${text && ','}${JSON.stringify(name)}:${canonical(fields[name], depth)}`;
  }
  return `{${text}}`;
}

function canonicalCollection(value: object, depth: number): string {
  if (types.isMap(value) || types.isSet(value)) {
    const members = Array.from(value as Iterable<unknown>, (member) => canonical(member, depth));
    return `${types.isMap(value) ? 'Map' : 'Set'}(${members.sort().join()})`;
  }
  // A RegExp, a Blob and their like show no fields, so that any two would compare equal.
  const kind = Object.prototype.toString.call(value).slice('[object '.length, -1);
  if (kind !== 'Object') throw incomparable(kind);
  return '{}';
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  // Not a comparison with Object.prototype, which differs between realms such as Jest's.
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

function incomparable(kind: string): Error {
  return misuse(
    `A ${kind} cannot be part of a key, a scope or a fingerprint. ` +
      'Give that option a synchronous function that returns plain data.',
  );
}
