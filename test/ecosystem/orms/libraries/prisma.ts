import { createRequire } from 'node:module';
import { withPrisma } from '../../../../docs/snippets/orms.js';
import { viaPrisma } from '../../../../docs/snippets/transactions.js';
import type { Client, Library } from '../../../support/databases/database.js';
import { checkedOutOf } from '../../../support/databases/postgres/pg.js';

/** The members that are used, of the client for either database. */
interface PrismaTransaction {
  effect: { create(query: { data: { name: string } }): Promise<unknown> };
  $executeRawUnsafe(sql: string, ...parameters: unknown[]): Promise<number>;
  $transaction(work: (tx: PrismaTransaction) => Promise<unknown>): Promise<unknown>;
}

const load = createRequire(import.meta.url);

const LEVELS = {
  'READ COMMITTED': 'ReadCommitted',
  'REPEATABLE READ': 'RepeatableRead',
  SERIALIZABLE: 'Serializable',
};

function prismaClient(
  PrismaClient,
  adapter: unknown,
  checkedOut: () => number,
): Client<PrismaTransaction> {
  const prisma = new PrismaClient({
    adapter,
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
    checkedOut,
    close: () => prisma.$disconnect(),
  };
}

export const prismaLibrary: Library<PrismaTransaction> = {
  name: 'Prisma',
  hasSavepoints: true,
  bridge: viaPrisma,
  async connect(connectionString, max) {
    // The adapter takes a pool only from its own copy of pg.
    const pool = new (load('pg').Pool)({ connectionString, max });
    const adapter = new (load('@prisma/adapter-pg').PrismaPg)(pool, { disposeExternalPool: true });
    return prismaClient(load('@prisma/client').PrismaClient, adapter, () => checkedOutOf(pool));
  },
};

export const prismaOnMysql: typeof prismaLibrary = {
  ...prismaLibrary,
  async connect(url, connectionLimit) {
    const { hostname: host, port, username: user, pathname } = new URL(url);
    const database = pathname.slice(1);
    const settings = { host, port: Number(port), user, database, connectionLimit };
    const adapter = new (load('@prisma/adapter-mariadb').PrismaMariaDb)(settings);
    // The adapter opens the pool, and Prisma keeps it to itself.
    const connect = adapter.connect.bind(adapter);
    let pool;
    adapter.connect = async () => {
      const connected = await connect();
      pool = connected.underlyingDriver();
      return connected;
    };
    return prismaClient(
      load('../../node_modules/.prisma/mysql/index.js').PrismaClient,
      adapter,
      () => pool?.activeConnections() ?? 0,
    );
  },
};
