import { NoOutboxError } from '../../follow-ups/outbox.js';
import { batched, type BatchItem } from '../batcher.js';
import { lazy } from '../sql/lazy.js';
import { isOutage } from './connection.js';
import { explainOutbox, type PostgresSchema } from './schema.js';

/** Gives statements the name of the outbox's table, which an app may not have made. */
export class OutboxTable {
  private readonly locate = lazy(() => this.schema.locateOutbox());

  constructor(private readonly schema: PostgresSchema) {}

  /** Throws a `NoOutboxError` if the table cannot be used. */
  async use<T>(run: (table: string) => Promise<T>): Promise<T> {
    let table = this.schema.outboxName;
    try {
      table = await this.locate();
      return await run(table);
    } catch (error) {
      throw explainOutbox(error, table);
    }
  }

  /** For a shortcut that also writes records. Where the table cannot be used, it does nothing and gives undefined. */
  batchedIfUsable<Item extends BatchItem, Result>(
    run: (items: Item[], table: string) => Promise<Result[]>,
  ): (item: Item) => Promise<Result | undefined> {
    const runAll = (items: Item[]): Promise<(Result | undefined)[]> =>
      this.use((table) => run(items, table)).catch((error: unknown) => {
        if (error instanceof NoOutboxError) return items.map(() => undefined);
        throw error;
      });
    return batched(runAll, { isOutage });
  }
}
