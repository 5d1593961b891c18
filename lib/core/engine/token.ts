import { randomFillSync } from 'node:crypto';

const TOKEN_BYTES = 9;
// One call to the random source costs more than all the rest of a claim, so it is made in bulk.
const pool = Buffer.alloc(TOKEN_BYTES * 512);
let used = pool.length;

export function newToken(): string {
  if (used === pool.length) {
    randomFillSync(pool);
    used = 0;
  }
  used += TOKEN_BYTES;
  return pool.toString('base64url', used - TOKEN_BYTES, used);
}
