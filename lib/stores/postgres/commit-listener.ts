// PostgreSQL answers the COMMIT of an aborted transaction with "ROLLBACK" and no error. No ORM passes that on.
import type { EventEmitter } from 'node:events';
import { adapterFor } from '../../transactions/adapters/index.js';
import { noteCommit } from '../../transactions/commit-status.js';

/** A rollback to a savepoint has the tag ROLLBACK too. */
const ENDING = /^(COMMIT|ROLLBACK|PREPARE TRANSACTION)/;

/** For each connection, an object that stands for its transaction. Anything that may have undone a write replaces it. */
const transactions = new WeakMap<EventEmitter, object>();

/** Gives a function that says which transaction `tx` is in now, if the library lets its pg client be reached. */
export async function listenForCommit(tx: unknown): Promise<() => object | undefined> {
  const client = await adapterFor(tx)?.clientOf?.(tx as never);
  const { connection, processID } = Object(client) as {
    connection?: EventEmitter;
    processID?: number;
  };
  if (!connection || processID === undefined) return () => undefined;
  if (!transactions.has(connection)) {
    const startNext = (): void => void transactions.set(connection, {});
    startNext();
    connection.on('errorMessage', startNext).on('commandComplete', ({ text }: { text: string }) => {
      if (text === 'COMMIT') noteCommit(transactions.get(connection));
      if (ENDING.test(text)) startNext();
    });
  }
  return () => transactions.get(connection);
}
