import { misuse } from '../../errors.js';
import type { Statement } from '../statement.js';

/** One database library's transaction object. It is told by its members, so nothing is imported. */
export interface Adapter<Tx = never> {
  recognizes(tx: Partial<Tx>): boolean;
  /** Runs a statement in the transaction. What it resolves to differs by library, so a store cannot count on it. */
  execute(tx: Tx, statement: Statement): PromiseLike<unknown>;
  /** Sends the changes that the library still holds in memory. */
  flush?(tx: Tx): Promise<void>;
}

export function notATransaction(): Error {
  return misuse(
    'The record needs an open transaction, and was given something else, such as a pool. Pass on what your ' +
      "database library gives a transaction's callback, or the connection that ran BEGIN.",
  );
}
