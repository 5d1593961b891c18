import type { MikroORM } from '@mikro-orm/postgresql';
import type { NodePgDatabase } from 'drizzle-orm/node-postgres';
import type { Knex } from 'knex';
import type { Kysely } from 'kysely';
import type { IdempotencyOptions } from 'nestjs-idempotency';
import type { Sequelize } from 'sequelize';
import type { DataSource } from 'typeorm';

/** Stands for the client that Prisma generates. A test checks the real one against it. */
interface PrismaClient {
  $transaction<T>(work: (tx: object) => Promise<T>): Promise<T>;
}

export const withTypeOrm = (db: DataSource): IdempotencyOptions => ({
  transactions: { run: (work) => db.transaction(work) },
});

export const withPrisma = (prisma: PrismaClient): IdempotencyOptions => ({
  transactions: { run: (work) => prisma.$transaction(work) },
});

export const withDrizzle = (db: NodePgDatabase): IdempotencyOptions => ({
  transactions: { run: (work) => db.transaction(work) },
});

export const withKysely = <Tables>(db: Kysely<Tables>): IdempotencyOptions => ({
  transactions: { run: (work) => db.transaction().execute(work) },
});

export const withKnex = (knex: Knex): IdempotencyOptions => ({
  transactions: { run: (work) => knex.transaction(work) },
});

export const withSequelize = (sequelize: Sequelize): IdempotencyOptions => ({
  transactions: { run: (work) => sequelize.transaction(work) },
});

export const withMikroOrm = ({ em }: MikroORM): IdempotencyOptions => ({
  transactions: {
    run: (work) => em.transactional(work),
    current: () => (em.isInTransaction() ? em.getContext() : undefined),
  },
});
