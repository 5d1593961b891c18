import type { Adapter } from './adapter.js';

interface Prisma {
  $executeRawUnsafe(sql: string, ...values: unknown[]): PromiseLike<unknown>;
}

/** The client that an interactive `$transaction()` passes. The values are bound, despite the name. */
export const prisma: Adapter<Prisma> = {
  recognizes: (tx) => typeof tx.$executeRawUnsafe === 'function',
  execute: (tx, statement) => tx.$executeRawUnsafe(statement.text(), ...statement.values),
};
