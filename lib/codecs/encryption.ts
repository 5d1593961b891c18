import { createCipheriv, createDecipheriv, randomBytes } from 'node:crypto';
import { types } from 'node:util';
import { refuse } from '../errors.js';
import { FORMAT_VERSION, KIND } from '../engine/record.js';

const CIPHER = 'aes-256-gcm';
const MARK = Buffer.of(FORMAT_VERSION, KIND.sealed);
const KEY_LENGTH = 32;
const NONCE_LENGTH = 12;
const TAG_LENGTH = 16;

/** The key's bytes, or undefined if it is not 32 of them. A passphrase is never stretched into one. */
export function encryptionKey(key: unknown): Buffer | undefined {
  if (types.isUint8Array(key)) return key.length === KEY_LENGTH ? Buffer.from(key) : undefined;
  // A secret read from a file ends in a newline.
  const text = typeof key === 'string' ? key.trim() : '';
  if (/^[\da-f]{64}$/i.test(text)) return Buffer.from(text, 'hex');
  return /^[\w+/-]{43}=?$/.test(text) ? Buffer.from(text, 'base64') : undefined;
}

/** A sealed record is the mark, a nonce, the tag and the ciphertext of an ordinary record. */
export class Encryption {
  readonly #keys: readonly [Buffer, ...Buffer[]];

  constructor(
    keys: readonly [Buffer, ...Buffer[]],
    private readonly plaintext: 'write' | 'read' | 'refuse',
  ) {
    this.#keys = keys;
  }

  /** `boundTo` is authenticated with the record, so that a copy under another key does not open. */
  seal(record: Buffer, boundTo: string): Buffer {
    if (this.plaintext === 'write') return record;
    const nonce = randomBytes(NONCE_LENGTH);
    const cipher = createCipheriv(CIPHER, this.#keys[0], nonce).setAAD(Buffer.from(boundTo));
    const ciphertext = Buffer.concat([cipher.update(record), cipher.final()]);
    return Buffer.concat([MARK, nonce, cipher.getAuthTag(), ciphertext]);
  }

  open(stored: Buffer, boundTo: string): Buffer {
    if (!MARK.equals(stored.subarray(0, MARK.length))) {
      // Anyone who can write to the store could have made it.
      if (this.plaintext === 'refuse') throw refuse.unreadable('it is not encrypted');
      return stored;
    }
    for (const key of this.#keys) {
      const record = decrypt(key, stored.subarray(MARK.length), boundTo);
      if (record) return record;
    }
    throw refuse.unreadable('no configured encryption key opens it');
  }
}

function decrypt(key: Buffer, sealed: Buffer, boundTo: string): Buffer | undefined {
  const textStart = NONCE_LENGTH + TAG_LENGTH;
  try {
    const nonce = sealed.subarray(0, NONCE_LENGTH);
    const decipher = createDecipheriv(CIPHER, key, nonce, { authTagLength: TAG_LENGTH })
      .setAAD(Buffer.from(boundTo))
      .setAuthTag(sealed.subarray(NONCE_LENGTH, textStart));
    return Buffer.concat([decipher.update(sealed.subarray(textStart)), decipher.final()]);
  } catch {
    return undefined;
  }
}
