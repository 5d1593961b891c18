import type { Statement } from '../statement.js';
import { notATransaction, type Adapter } from './adapter.js';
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
  const adapter = adapterFor(tx);
  if (!adapter) throw notATransaction();
  return adapter.execute(tx as never, statement);
}
