import { ERRNO, hasErrno, redact } from './errors.js';
import type { Pools } from './pools.js';

/** A row's columns in order, as the server sent them. */
export type Cells = (Buffer | null)[];

/** Overrides whatever the app's pool does to statements and rows. */
const AS_SENT = {
  values: [],
  namedPlaceholders: false,
  nestTables: false,
  rowsAsArray: true,
  // `false` would give way to a function in the pool's settings.
  typeCast: (field: { buffer(): Buffer | null }): Buffer | null => field.buffer(),
};

const DEADLOCK_RETRIES = 10;

/** Runs statements that each commit by themselves, so that no lock outlasts a round trip. */
export class Connection {
  constructor(private readonly pools: Pools) {}

  async read(sql: string): Promise<Cells[]> {
    return (await this.run(sql)) as Cells[];
  }

  /** Counts rows. Each UPDATE here changes every row that it finds, so FOUND_ROWS makes no difference. */
  async write(sql: string): Promise<number> {
    return ((await this.run(sql)) as { affectedRows: number }).affectedRows;
  }

  private async run(sql: string): Promise<unknown> {
    const pool = await this.pools.forStore();
    for (let retries = 0; ; retries++) {
      try {
        return (await pool.query({ ...AS_SENT, sql }))[0];
      } catch (error) {
        // The statement was undone, and the one that it met has gone ahead.
        const isPassing = hasErrno(error, ERRNO.deadlock, ERRNO.rowTooNew);
        if (!isPassing || retries === DEADLOCK_RETRIES) throw redact(error);
      }
    }
  }
}
