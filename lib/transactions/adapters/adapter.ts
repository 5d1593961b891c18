import { misuse } from '../../errors.js';
import { IdempotencyConfigError } from '../../options/config.error.js';
import type { Statement } from '../statement.js';

/** One database library's transaction object. It is told by its members, so nothing is imported. */
export interface Adapter<Tx = never> {
  recognizes(tx: Partial<Tx>): boolean;
  /** Whether the library itself knows that this is a transaction, and no pool or idle connection. */
  isTransaction(tx: Tx): boolean;
  /** Runs a statement in the transaction. What it resolves to differs by library, so a store cannot count on it. */
  execute(tx: Tx, statement: Statement): PromiseLike<unknown>;
  /** Sends the changes that the library still holds in memory. */
  flush?(tx: Tx): Promise<void>;
  /** The driver's own client underneath, or a promise of it. Without one, the store is asked about each commit. */
  clientOf?(tx: Tx): unknown;
}

export function notATransaction(): Error {
  return misuse(
    'The store needs an open transaction to write the result in, and was given something else, such as a pool. ' +
      "Pass on what your database library gives a transaction's callback, or the connection that ran BEGIN.",
  );
}

export class OtherDatabaseError extends IdempotencyConfigError {
  constructor() {
    super('INVALID_OPTION', {
      option: 'store',
      value: Symbol('not usable'),
      fix:
        "The store is in another database than the app's transactions, so a result cannot commit with its work. " +
        'Give the store the database that your ORM uses, or set transactions.run to open a transaction there.',
    });
  }
}
