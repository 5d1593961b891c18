import { types } from 'node:util';

const KEY_LENGTH = 32;

/** The key's bytes, or undefined if it is not 32 of them. A passphrase is never stretched into one. */
export function encryptionKey(key: unknown): Buffer | undefined {
  if (types.isUint8Array(key)) return key.length === KEY_LENGTH ? Buffer.from(key) : undefined;
  // A secret read from a file ends in a newline.
  const text = typeof key === 'string' ? key.trim() : '';
  if (/^[\da-f]{64}$/i.test(text)) return Buffer.from(text, 'hex');
  return /^[\w+/-]{43}=?$/.test(text) ? Buffer.from(text, 'base64') : undefined;
}
