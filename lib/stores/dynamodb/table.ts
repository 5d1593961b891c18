import { setTimeout as sleep } from 'node:timers/promises';
import {
  CreateTableCommand,
  DescribeTableCommand,
  DescribeTimeToLiveCommand,
  UpdateTimeToLiveCommand,
  type DynamoDBClient,
  type TableDescription,
} from '@aws-sdk/client-dynamodb';
import { backoffDelays } from '../../time.js';
import type { StoreWarning } from '../../engine/store.js';
import { ignoring, inTime, isBusy, isNamed, untilAdmitted } from './requests.js';

/** No other library's table is likely to have a key of this name, which is how ours is recognised. */
export const KEY = 'idempotency_key';
export const EXPIRY = 'expires_at';

const NOT_FOUND = 'ResourceNotFoundException';
const UNTIL_ACTIVE = {
  retries: Infinity,
  interval: 50,
  multiplier: 2,
  maxInterval: 2000,
  maxTotal: 120_000,
};
const UNTIL_TTL_SHOWS = { retries: 5, interval: 100, multiplier: 2 };

/** Creates the table, and says what is wrong with it. */
export class DynamoDbTable {
  private readonly title: string;
  /** DescribeTimeToLive has by far the lowest limit, so the check does not ask again after `migrate()`. */
  private isTtlSettled = false;

  constructor(
    private readonly client: DynamoDBClient,
    readonly name: string,
  ) {
    this.title = `DynamoDB table ${JSON.stringify(name)}`;
  }

  async migrate(): Promise<void> {
    const found = await untilAdmitted(() => this.describe());
    if (!found) await untilAdmitted(() => this.create());
    if (!isOurs(await this.waitUntilActive(found))) throw new Error(this.foreignMessage());

    // The store works without Time to Live, so a boot does not wait until DynamoDB will tell of it.
    const known = found && (await this.ttlAttribute().catch(assumeTtlIfBusy));
    const attribute = known ?? (await this.turnOnTtl());
    if (attribute !== EXPIRY) throw new Error(this.otherTtlMessage(attribute));
    this.isTtlSettled = true;
  }

  /** Rejects if DynamoDB does not describe the table, as when it throttles the call. */
  async warnings(): Promise<StoreWarning[]> {
    const found = await this.describe();
    if (!found) return [{ message: this.missingMessage() }];
    if (!isOurs(found)) return [{ message: this.foreignMessage() }];

    const warnings: StoreWarning[] = [];
    if (found.Replicas?.length && found.MultiRegionConsistency !== 'STRONG') {
      const message =
        `The ${this.title} is a global table. Each region checks a key in its own copy, so a ` +
        'retry that reaches another region can run the work again. Use a table that is in one region only.';
      warnings.push({ message, mayRunTwice: true });
    }
    const attribute = this.isTtlSettled ? EXPIRY : await this.ttlAttribute().catch(() => EXPIRY);
    if (attribute === undefined) {
      const message =
        `Time to Live is off for the ${this.title}, so expired keys are never removed. ` +
        `Call await store.migrate(), or turn it on for the attribute "${EXPIRY}".`;
      warnings.push({ message });
    } else if (attribute !== EXPIRY) warnings.push({ message: this.otherTtlMessage(attribute) });
    return warnings;
  }

  /** What a failed call on an item shows of the set-up. An outage shows nothing. */
  warningsFor(action: string, error: unknown): string[] {
    if (isNamed(error, 'AccessDeniedException')) {
      return [`This role may not use the ${this.title}. Allow it dynamodb:${action}.`];
    }
    if (isNamed(error, 'ValidationException')) return [this.foreignMessage()];
    return isNamed((error as Error).cause, NOT_FOUND) ? [this.missingMessage()] : [];
  }

  /** For `catch`. The SDK's own message for a missing table names no table. */
  readonly explain = (error: unknown): never => {
    throw isNamed(error, NOT_FOUND) ? new Error(this.missingMessage(), { cause: error }) : error;
  };

  private async describe(): Promise<TableDescription | undefined> {
    const command = new DescribeTableCommand({ TableName: this.name });
    return (
      await inTime((options) => this.client.send(command, options)).catch(ignoring(NOT_FOUND))
    )?.Table;
  }

  private async create(): Promise<void> {
    const command = new CreateTableCommand({
      TableName: this.name,
      KeySchema: [{ AttributeName: KEY, KeyType: 'HASH' }],
      AttributeDefinitions: [{ AttributeName: KEY, AttributeType: 'S' }],
      BillingMode: 'PAY_PER_REQUEST',
    });
    // Another instance was first.
    await inTime((options) => this.client.send(command, options)).catch(
      ignoring('ResourceInUseException'),
    );
  }

  /** A new table may be described as missing for a while. SDK 3.0 has no `waitUntilTableExists`. */
  private async waitUntilActive(found: TableDescription | undefined): Promise<TableDescription> {
    for (const pause of backoffDelays(UNTIL_ACTIVE)) {
      if (found?.TableStatus === 'ACTIVE' || found?.TableStatus === 'UPDATING') return found;
      await sleep(pause);
      found = await untilAdmitted(() => this.describe());
    }
    throw new Error(
      `The ${this.title} is still ${found?.TableStatus ?? 'missing'} after two minutes. ` +
        'Check its status in DynamoDB, and call store.migrate() again.',
    );
  }

  /** Undefined while Time to Live is off. */
  private async ttlAttribute(): Promise<string | undefined> {
    const command = new DescribeTimeToLiveCommand({ TableName: this.name });
    const { TimeToLiveDescription: ttl } = await inTime((options) =>
      this.client.send(command, options),
    );
    const isOn = ttl?.TimeToLiveStatus === 'ENABLED' || ttl?.TimeToLiveStatus === 'ENABLING';
    return isOn ? ttl.AttributeName : undefined;
  }

  /** Resolves to the attribute that it is now on for. */
  private async turnOnTtl(): Promise<string> {
    const command = new UpdateTimeToLiveCommand({
      TableName: this.name,
      TimeToLiveSpecification: { Enabled: true, AttributeName: EXPIRY },
    });
    try {
      await untilAdmitted(() => inTime((options) => this.client.send(command, options)));
      return EXPIRY;
    } catch (error) {
      // DynamoDB refuses the second of two instances, and may not show the first one's change at once.
      for (const pause of backoffDelays(UNTIL_TTL_SHOWS)) {
        await sleep(pause);
        const attribute = await this.ttlAttribute().catch(assumeTtlIfBusy);
        if (attribute !== undefined) return attribute;
      }
      throw new Error(
        `Could not turn on Time to Live for the ${this.title}. Check that the role is allowed ` +
          `dynamodb:UpdateTimeToLive, and call store.migrate() again. DynamoDB said: ${String(error)}`,
        { cause: error },
      );
    }
  }

  private missingMessage(): string {
    return `The ${this.title} does not exist, or is not ready. Call await store.migrate() at start-up.`;
  }

  private foreignMessage(): string {
    return (
      `The ${this.title} belongs to something else: its key is not the string "${KEY}" alone. ` +
      'Give DynamoDbStore another name in its table option.'
    );
  }

  private otherTtlMessage(attribute: string): string {
    return (
      `The ${this.title} has Time to Live on the attribute ${JSON.stringify(attribute)}, so expired ` +
      `keys are never removed. Move it to "${EXPIRY}".`
    );
  }
}

function assumeTtlIfBusy(error: unknown): string {
  if (isBusy(error)) return EXPIRY;
  throw error;
}

function isOurs({ KeySchema = [], AttributeDefinitions = [] }: TableDescription): boolean {
  return (
    KeySchema.length === 1 &&
    KeySchema[0]?.AttributeName === KEY &&
    AttributeDefinitions.find(({ AttributeName }) => AttributeName === KEY)?.AttributeType === 'S'
  );
}
