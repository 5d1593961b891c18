import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { withPrisma } from '../../../../docs/snippets/orms.js';
import { viaPrisma } from '../../../../docs/snippets/transactions.js';
import type { Library } from '../database.js';
import { checkedOutOf } from './pg.js';

/** The members that are used. Prisma's own types exist only once it is installed. */
interface PrismaTransaction {
  effect: { create(query: { data: { name: string } }): Promise<unknown> };
  $executeRawUnsafe(sql: string, ...parameters: unknown[]): Promise<number>;
  $transaction(work: (tx: PrismaTransaction) => Promise<unknown>): Promise<unknown>;
}

const LEVELS = {
  'READ COMMITTED': 'ReadCommitted',
  'REPEATABLE READ': 'RepeatableRead',
  SERIALIZABLE: 'Serializable',
};

export const prismaLibrary: Library<PrismaTransaction> = {
  name: 'Prisma',
  installAdvice: existsSync('test/prisma/node_modules/.prisma/client/schema.prisma')
    ? undefined
    : 'npm ci --prefix test/prisma && npm run --prefix test/prisma generate',
  hasSavepoints: true,
  bridge: viaPrisma,
  async connect(connectionString, max) {
    const load = createRequire(resolve('test/prisma/package.json'));
    // The adapter takes a pool only from its own copy of pg.
    const pool = new (load('pg').Pool)({ connectionString, max });
    const prisma = new (load('@prisma/client').PrismaClient)({
      adapter: new (load('@prisma/adapter-pg').PrismaPg)(pool, { disposeExternalPool: true }),
      // By default Prisma waits two seconds for a connection, which a busy machine can exceed.
      transactionOptions: { maxWait: 20_000, timeout: 20_000 },
    });
    return {
      options: withPrisma(prisma),
      nonTransactions: { prisma, extended: prisma.$extends({}) },
      transaction: (work, isolation) =>
        prisma.$transaction(work, isolation && { isolationLevel: LEVELS[isolation] }),
      savepoint: (tx, work) => tx.$transaction(work),
      insert: (tx, name) => tx.effect.create({ data: { name } }),
      execute: (tx, statement) => tx.$executeRawUnsafe(statement),
      checkedOut: () => checkedOutOf(pool),
      close: () => prisma.$disconnect(),
    };
  },
};
