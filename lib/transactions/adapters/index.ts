import { findSession } from '../mongo-session.js';
import { conceal, redact } from '../redact.js';
import type { Statement } from '../statement.js';
import { notATransaction, OtherDatabaseError, type Adapter } from './adapter.js';
import { driver } from './driver.js';
import { drizzle } from './drizzle.js';
import { knex } from './knex.js';
import { kysely } from './kysely.js';
import { mikroOrm } from './mikro-orm.js';
import { mysql2 } from './mysql2.js';
import { prisma } from './prisma.js';
import { sequelize } from './sequelize.js';
import { sqlFunction } from './sql-function.js';

/** The most particular first. */
const ADAPTERS: Adapter[] = [
  prisma,
  mikroOrm,
  sequelize,
  knex,
  kysely,
  drizzle,
  mysql2,
  driver,
  sqlFunction,
];

export function adapterFor(tx: unknown): Adapter | undefined {
  return tx ? ADAPTERS.find((adapter) => adapter.recognizes(tx as never)) : undefined;
}

export async function executeIn(tx: unknown, statement: Statement): Promise<unknown> {
  if (findSession(tx)) throw new OtherDatabaseError();
  const adapter = adapterFor(tx);
  if (!adapter) throw notATransaction();
  return adapter.execute(tx as never, statement);
}

/** Runs a statement that holds a record or follow-ups' data. Neither the library's query log nor its error may show those. */
export async function writeRecordIn(
  tx: unknown,
  secrets: Buffer[],
  toStatement: (...secrets: Buffer[]) => Statement,
): Promise<unknown> {
  try {
    return await executeIn(tx, toStatement(...secrets.map(conceal)));
  } catch (error) {
    throw redact(error, secrets);
  }
}

/** Whether a query has given a row, which must have a column `found`. An answer of an unknown shape counts as none. */
export function hasRow(answer: unknown): boolean {
  // Prisma gives a count, and the others the rows: bare, under `rows`, or first in a pair.
  if (typeof answer === 'number') return answer > 0;
  let row = (answer as { rows?: unknown } | undefined)?.rows ?? answer;
  while (Array.isArray(row)) row = row[0];
  return 'found' in Object(row);
}
