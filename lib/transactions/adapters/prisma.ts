import type { Adapter } from './adapter.js';

interface Prisma {
  readonly $connect?: unknown;
  $executeRawUnsafe(sql: string, ...values: unknown[]): PromiseLike<unknown>;
}

/** The client that an interactive `$transaction()` passes. The values are bound, despite the name. */
export const prisma: Adapter<Prisma> = {
  recognizes: (tx) => typeof tx.$executeRawUnsafe === 'function',
  isTransaction: (tx) => tx.$connect === undefined,
  execute: (tx, statement) => tx.$executeRawUnsafe(statement.text(), ...statement.values),
};
