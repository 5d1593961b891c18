// What each library's transaction is on MongoDB. They are told by their members, so nothing is imported.
import { misuse } from '../errors.js';

/** The driver's `ClientSession`, which Mongoose passes on as it is. */
export interface MongoSession {
  /** A new object for each transaction. */
  readonly transaction?: object;
  inTransaction(): boolean;
  commitTransaction(...args: unknown[]): Promise<unknown>;
}

interface MikroOrmManager {
  getTransactionContext(): unknown;
}

export function findSession(tx: unknown): MongoSession | undefined {
  const inner = (tx as Partial<MikroOrmManager> | undefined)?.getTransactionContext?.() ?? tx;
  const { inTransaction, commitTransaction } = Object(inner) as Partial<MongoSession>;
  return inTransaction && commitTransaction ? (inner as MongoSession) : undefined;
}

/** TypeORM's manager or query runner on MongoDB, where beginning, committing and rolling back do nothing. */
export function isFakeTransaction(tx: unknown): boolean {
  const { manager = tx } = Object(tx) as { manager?: unknown };
  return 'mongoQueryRunner' in Object(manager);
}

export function refuseFakeTransaction(tx: unknown): void {
  if (!isFakeTransaction(tx)) return;
  throw misuse(
    'This call needs an open transaction, and TypeORM has no transactions on MongoDB: each write commits by itself. ' +
      "Set transactions.run to (work) => store.transaction(work), and pass { session: attempt.tx } to a MongoRepository's " +
      'insertOne() or updateOne(). Its save() takes no session.',
  );
}
