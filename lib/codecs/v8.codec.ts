import { types } from 'node:util';
import { deserialize, serialize } from 'node:v8';
import type { Codec } from './codec.js';
import { readFields } from './instances.js';

/**
 * A codec that uses Node's structured serialization. It keeps cycles, but not your classes. The `type` option
 * restores the class of the result itself, or of each item of a list. The codec does not keep a `URL`, a `Decimal`, a
 * BSON value or a Mongoose document.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ codec: v8Codec() });
 * ```
 */
export function v8Codec(): Codec {
  return {
    name: 'v8',
    encode(value): Buffer {
      try {
        return serialize(value);
      } catch {
        return serialize(copyReadable(value, new Map()));
      }
    },
    decode: (bytes): unknown => deserialize(bytes),
  };
}

/** Leaves out each getter that throws, where V8 would give up on the whole value. */
function copyReadable(value: unknown, copies: Map<unknown, object>): unknown {
  if (copies.has(value)) return copies.get(value);
  const copy = (member: unknown): unknown => copyReadable(member, copies);
  if (types.isMap(value)) {
    const map = new Map();
    copies.set(value, map);
    value.forEach((member, key) => map.set(copy(key), copy(member)));
  } else if (types.isSet(value)) {
    const set = new Set();
    copies.set(value, set);
    value.forEach((member) => set.add(copy(member)));
  } else if (Array.isArray(value) || Object.prototype.toString.call(value) === '[object Object]') {
    // With no prototype, `__proto__` is a field like any other.
    const fields = (Array.isArray(value) ? [] : Object.create(null)) as Record<string, unknown>;
    copies.set(value, fields);
    for (const [name, field] of readFields(value as object)) fields[name] = copy(field);
  }
  return copies.get(value) ?? value;
}
