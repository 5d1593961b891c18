// When InnoDB splits a page, a lock on a row may spread to the gap before that row. Under REPEATABLE READ
// it would then hold up claims of other keys until the transaction ends. So the transaction first inserts
// a spacer: an expired row that is so close before the key that no other key fits between the two.
// Its own lock stays implicit, and so cannot spread, as long as no locking read passes over it.
import { newToken } from '../../engine/store.js';
import { encode, text } from './literals.js';

/** It sorts after every character that a key may have. */
const HIGHEST = '\x7f';

export const IS_SPACER = `LOCATE(${text(HIGHEST)}, id) > 0`;

/** Each is new, since an insert that met an older one would lock that, and the gap before it. */
export function spacerBefore(key: string): Buffer {
  const lower = String.fromCharCode(key.charCodeAt(key.length - 1) - 1);
  return encode(`${key.slice(0, -1)}${lower}${HIGHEST}${newToken()}`);
}
