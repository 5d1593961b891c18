import { deserialize, serialize } from 'node:v8';
import type { Codec } from '../engine/values.js';

/**
 * A codec that uses Node's structured serialization. It keeps cycles and typed arrays, but not your
 * classes.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ codec: v8Codec() });
 * ```
 */
export function v8Codec(): Codec {
  return {
    name: 'v8',
    encode: (value): Buffer => serialize(value),
    decode: (bytes): unknown => deserialize(bytes),
  };
}
