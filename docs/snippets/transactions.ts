import { sql as drizzleSql, type SQL } from 'drizzle-orm';
import { CompiledQuery, type Transaction } from 'kysely';
import type { SqlFunction } from 'nestjs-idempotency';

export function viaDrizzle(tx: { execute(query: SQL): PromiseLike<unknown> }): SqlFunction {
  return (sql, parameters) => {
    const parts = sql
      .split(/\$(\d+)/)
      .map((part, index) =>
        index % 2 ? drizzleSql.param(parameters[Number(part) - 1]) : drizzleSql.raw(part),
      );
    return tx.execute(drizzleSql.join(parts));
  };
}

export function viaKysely<Database>(tx: Transaction<Database>): SqlFunction {
  return (sql, parameters) => tx.executeQuery(CompiledQuery.raw(sql, parameters));
}

export function viaPrisma(tx: {
  $executeRawUnsafe(sql: string, ...parameters: unknown[]): PromiseLike<number>;
}): SqlFunction {
  return (sql, parameters) => tx.$executeRawUnsafe(sql, ...parameters);
}
