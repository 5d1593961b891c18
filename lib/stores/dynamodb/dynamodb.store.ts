import type { DynamoDBClient } from '@aws-sdk/client-dynamodb';
import { checkFields, is, type Rules } from '../../options/check.js';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import type { StoreInfo, StoreWarning } from '../../engine/store.js';
import { CompareAndSetStore } from '../compare-and-set.store.js';
import { DynamoDbItems } from './items.js';
import { ignoring } from './requests.js';
import { DynamoDbTable } from './table.js';

/** What the store uses of the AWS SDK v3's `DynamoDBClient` or `DynamoDBDocumentClient`. */
export interface DynamoDbClient {
  send(command: object): Promise<unknown>;
}

/** Options of `DynamoDbStore`. */
export interface DynamoDbStoreOptions {
  /**
   * A name or an ARN. Services that share an account each need their own.
   * @default 'idempotency_records'
   */
  table?: string;
}

const RULES: Rules<DynamoDbStoreOptions> = {
  table: is.matching(
    /^(arn:[\w:-]+:table\/)?[\w.-]{3,255}$/,
    "Write a table's ARN, or a name of 3 to 255 letters, digits, dots, hyphens and underscores.",
  ),
};

/**
 * Keeps keys in a DynamoDB table, through the AWS SDK v3. It cannot join a transaction.
 *
 * - Rights: calls need `dynamodb:GetItem`, `PutItem` and `DeleteItem`. Listing and erasing need `Scan`.
 *   Without `DescribeTable` and `DescribeTimeToLive`, the table's settings are not checked at start-up.
 * - Size: a result may take 300,000 bytes, with its headers and encryption. For a larger one, a retry gets a
 *   410.
 * - Cost: a first call makes two strongly consistent reads and two writes, a renewal one of each, and a
 *   replay one read. Every listing reads the whole table, whatever its filter, and can use up provisioned
 *   capacity.
 *
 * @example
 * const store = new DynamoDbStore(new DynamoDBClient(), { table: 'orders-idempotency' });
 * await store.migrate();
 */
export class DynamoDbStore extends CompareAndSetStore {
  readonly info: StoreInfo;
  /** An item holds 409,600 bytes. In base64 this is 400,000, which leaves room for the key and the rest. */
  readonly maxRecordSize: number = 300_000;
  private readonly table: DynamoDbTable;
  private readonly items: DynamoDbItems;

  /**
   * Takes a `DynamoDBClient` or a `DynamoDBDocumentClient`, and never closes it. Each pooled connection that
   * has fallen silent fails one request. To drop idle ones sooner, create the client with
   * `requestHandler: { httpsAgent: { timeout: 5000 } }`.
   */
  constructor(client: DynamoDbClient, options: DynamoDbStoreOptions = {}) {
    checkClient(client);
    checkFields(RULES, options, { parent: 'DynamoDbStore' });
    const table = new DynamoDbTable(
      client as DynamoDBClient,
      options.table ?? 'idempotency_records',
    );
    const items = new DynamoDbItems(client as DynamoDBClient, table);
    super(items, items.clock);
    this.table = table;
    this.items = items;
    this.info = { type: 'DynamoDbStore', shared: true, atomic: true, prefix: table.name };
  }

  /**
   * Creates an on-demand table if it is missing, waits up to two minutes for it, and turns on its Time to
   * Live. Many instances may run it at once. It needs `DescribeTable` and `DescribeTimeToLive`, and the first
   * time `CreateTable` and `UpdateTimeToLive`. On dynalite it creates the table, and then fails at Time to
   * Live. A table that you make yourself must have no sort key.
   */
  migrate(): Promise<void> {
    return this.table.migrate();
  }

  /** Warns of a missing, foreign or global table, of missing rights, and of a Time to Live that is off. */
  async check(): Promise<StoreWarning[]> {
    const [ofItems, ofTable = []] = await Promise.all([
      this.items.warnings(),
      // The role need not describe the table to use it. After any other failure, the check is made again.
      this.table.warnings().catch(ignoring('AccessDeniedException')),
    ]);
    const warnings = [...ofItems.map((message) => ({ message })), ...ofTable];
    return [...new Map(warnings.map((warning) => [warning.message, warning])).values()];
  }
}

function checkClient(client: unknown): void {
  const { send, config } = Object(client) as { send?: unknown; config?: { serviceId?: string } };
  // Early releases of the SDK spell it in lower case.
  if (typeof send === 'function' && /^dynamodb$/i.test(config?.serviceId ?? 'DynamoDB')) return;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'DynamoDbStore.client',
    value: typeof client === 'string' ? HIDDEN : client,
    fix: 'Pass a client of the AWS SDK v3 first, as in new DynamoDbStore(new DynamoDBClient()).',
  });
}
