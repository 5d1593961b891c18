import { check, Rule } from '../../options/check.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from '../../engine/store.js';
import { storeOver, type FullStore } from '../compare-and-set.store.js';
import { checkClient, type DynamoDbClient } from './client.js';
import { Items } from './items.js';
import type { SdkClient } from './sdk.js';
import { Table } from './table.js';

/** Options of `DynamoDbStore`. */
export interface DynamoDbStoreOptions {
  /**
   * A name or an ARN. Services that share an account each need their own.
   * @default 'idempotency_records'
   */
  table?: string;
}

class Schema {
  @Rule(
    (value) =>
      !(typeof value === 'string' && /^(arn:[\w:-]+:table\/)?[\w.-]{3,255}$/.test(value)) &&
      "Write a table's ARN, or a name of 3 to 255 letters, digits, dots, hyphens and underscores.",
  )
  table: unknown;
}

/**
 * Keeps keys in a DynamoDB table, through the AWS SDK v3.
 *
 * @example
 * const store = new DynamoDbStore(new DynamoDBClient(), { table: 'orders-idempotency' });
 * await store.migrate();
 */
export class DynamoDbStore implements IdempotencyStore {
  readonly info: StoreInfo;
  /** An item holds 409,600 bytes. In base64 this is 400,000, which leaves room for the key and the rest. */
  readonly maxRecordSize: number = 300_000;
  private readonly table: Table;
  private readonly items: Items;
  private readonly store: FullStore;

  constructor(client: DynamoDbClient, options: DynamoDbStoreOptions = {}) {
    checkClient(client);
    check(Schema, options, { parent: 'DynamoDbStore' });
    const { table = 'idempotency_records' } = options;
    this.table = new Table(client as SdkClient, table);
    this.items = new Items(client as SdkClient, this.table);
    this.store = storeOver(this.items, this.items.clock.now);
    this.info = { type: 'DynamoDbStore', shared: true, atomic: true, prefix: table };
  }

  /** Creates the table if it is missing, waits for it, and turns on its Time to Live. Many instances may run it at once. */
  migrate(): Promise<void> {
    return this.table.migrate();
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    return this.store.claim(key, claim);
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.store.renew(key, claim);
  }

  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return this.store.complete(key, claim, record);
  }

  release(key: string, claim: Claim): Promise<void> {
    return this.store.release(key, claim);
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.store.get(key);
  }

  delete(key: string): Promise<boolean> {
    return this.store.delete(key);
  }

  deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    return this.store.deleteIf(key, state, token);
  }

  timeLeft(key: string): Promise<number | undefined> {
    return this.store.timeLeft(key);
  }

  /** Scans the whole table, whatever the prefix. The role needs `dynamodb:Scan`. */
  list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    return this.store.list(prefix);
  }

  /** Warns of a missing, foreign or global table, of missing rights, and of a Time to Live that is off. */
  async check(): Promise<StoreWarning[]> {
    const [ofItems, ofTable] = await Promise.all([
      this.items.warnings(),
      this.table.warnings().catch(() => []),
    ]);
    const warnings = [...ofItems.map((message) => ({ message })), ...ofTable];
    return [...new Map(warnings.map((warning) => [warning.message, warning])).values()];
  }
}
