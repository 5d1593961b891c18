// What a database store provides for follow-ups: one table of rows that fall due. What a row means is in entries.ts.
import { IdempotencyError } from '../errors.js';

/** Which row, as it was last seen. */
export interface RowVersion {
  /** The store key of the call that it follows. */
  readonly key: string;
  /** Unique within the key. Printable ASCII without spaces, at most 64 characters long. */
  readonly id: string;
  /** A token, which is new with each write. */
  readonly version: string;
}

export interface OutboxRow extends RowVersion {
  /** Only an instance that has this follow-up takes the row. Text of at most 100 characters. */
  readonly name: string;
  /** Whole milliseconds by the database's clock. It is negative once the time has passed. */
  readonly dueIn: number;
  /** JSON, of any length. */
  readonly state: string;
  /** It may hold the app's values, so no log and no error may show it. It may be empty. */
  readonly data: Buffer;
}

export type ListedRow = Omit<OutboxRow, 'data'>;

/** What is left out stays as it is. */
export type RowChange = Pick<OutboxRow, 'version' | 'name' | 'state'> &
  Partial<Pick<OutboxRow, 'dueIn' | 'data'>>;

/**
 * Each method is one atomic step on the store's own connections, and no read waits for a transaction. Rows never
 * expire. If the table cannot be used, each method throws a `NoOutboxError`.
 */
export interface Outbox {
  /** False if the key has a row with that id. */
  insert(row: OutboxRow): Promise<boolean>;
  /** False if the row is gone, or has another version. */
  update(seen: RowVersion, change: RowChange): Promise<boolean>;
  /** False if the row is gone, or has another version. */
  remove(seen: RowVersion): Promise<boolean>;
  /** The rows of one key, in any order. */
  read(key: string): Promise<OutboxRow[]>;
  /** For each name, up to `limit` rows that are due, the longest due first. Other rows add nothing to its cost. */
  due(names: readonly string[], limit: number): Promise<ListedRow[]>;
  /** The names that have rows. It costs one look into the index for each name. */
  names(): Promise<string[]>;
  /** The next few hundred rows in the order of their keys and ids, or the first. Empty at the end. */
  page(after?: Pick<RowVersion, 'key' | 'id'>): Promise<ListedRow[]>;
}

/** The table is missing, is another library's, or may not be used. The message says what to do. */
export class NoOutboxError extends IdempotencyError {
  constructor(advice: string) {
    super('IDEMPOTENCY_MISUSE', advice);
  }
}
