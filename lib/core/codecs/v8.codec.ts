import { deserialize, serialize } from 'node:v8';
import type { Codec } from '../engine/values.js';

/** Node's structured serialization. It keeps cycles and typed arrays, and revives no class. */
export function v8Codec(): Codec {
  return {
    name: 'v8',
    encode: (value): Buffer => serialize(value),
    decode: (bytes): unknown => deserialize(bytes),
  };
}
