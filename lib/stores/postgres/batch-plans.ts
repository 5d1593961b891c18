import type { Connection } from './connection.js';
import type { PostgresResult } from './pools.js';

/**
 * Planning is much of a batch's cost, so its statements are prepared, but only while the table is
 * large. A plan that was made for a small table would go on scanning it for each key as it grew.
 */
export class BatchPlans {
  private isTableLarge = false;
  /** How often the table has shrunk. It renames the statements, which leaves their old plans behind. */
  private generation = 0;

  constructor(private readonly connection: Connection) {}

  query(sql: string, values: unknown[]): Promise<PostgresResult> {
    return this.isTableLarge
      ? this.connection.queryPrepared(`${sql} /* ${this.generation} */`, values)
      : this.connection.query(sql, values);
  }

  noteTableSize(isLarge: boolean): void {
    if (this.isTableLarge && !isLarge) this.generation++;
    this.isTableLarge = isLarge;
  }
}
