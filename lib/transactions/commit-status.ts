// What a COMMIT has done, where its success or its failure does not say.
import { succeeds } from '../callbacks.js';
import type { Claim } from '../engine/store.js';
import { codesOf, layersOf } from './error-layers.js';
import { adapterFor } from './adapters/index.js';
import { findSession } from './mongo-session.js';
import { Statement } from './statement.js';

/** SQLSTATEs for bad data, a constraint, a transaction's state, a conflict or a trigger, and Prisma's codes for them. */
const REFUSALS = /^(2[235]...|40(?!003)...|P0...|P200[234]|P2034)$/;
const IN_FAILED_TRANSACTION = '25P02';

// A store notes which transaction it has written a record in, and whoever hears a commit notes that. They agree
// on an object that stands for the transaction.
const writtenIn = new WeakMap<Claim, object>();
const committed = new WeakSet<object>();

export function noteRecord(claim: Claim, transaction: object | undefined): void {
  if (transaction) writtenIn.set(claim, transaction);
}

export function noteCommit(transaction: object | undefined): void {
  if (transaction) committed.add(transaction);
}

/** Whether the server itself was heard to confirm the commit of this claim's record. Otherwise only its row can tell. */
export function isCommitConfirmed(claim: Claim): boolean {
  return committed.has(writtenIn.get(claim) as object);
}

/** Whether the server has answered a COMMIT with a refusal. After any other error, it may have committed. */
export function isRefusedCommit(error: unknown): boolean {
  // An ORM's after-commit hook may fail in a statement of its own.
  const isOtherStatement = layersOf(error).some(({ query, sql }) => {
    const statement = query ?? sql;
    return typeof statement === 'string' && !/^commit/i.test(statement);
  });
  return !isOtherStatement && codesOf(error).some((code) => REFUSALS.test(code));
}

/** Fails after an error that the work has swallowed, when PostgreSQL would turn the COMMIT into a rollback and say nothing. */
export async function probe(tx: unknown): Promise<void> {
  // MongoDB refuses the commit itself.
  if (findSession(tx)) return;
  await adapterFor(tx)?.execute(tx as never, new Statement(['SELECT 1'], [], String));
}

export async function speaksSql(tx: unknown): Promise<boolean> {
  if (findSession(tx) || !adapterFor(tx)) return false;
  return succeeds(probe(tx));
}

export function isDoomed(tx: unknown): Promise<boolean> {
  return probe(tx).then(
    () => false,
    (error: unknown) => codesOf(error).includes(IN_FAILED_TRANSACTION),
  );
}
