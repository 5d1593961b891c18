import type { Adapter } from './adapter.js';

interface Knex {
  readonly client: object;
  raw(sql: string, bindings: unknown[]): PromiseLike<unknown>;
}

/** A Knex transaction is a function, so this must be tried before a plain one. */
export const knex: Adapter<Knex> = {
  recognizes: (tx) => typeof tx.raw === 'function' && tx.client !== undefined,
  execute: (tx, statement) =>
    tx.raw(
      statement.text(
        () => '?',
        (part) => part.replaceAll('?', '\\?'),
      ),
      statement.values,
    ),
};
