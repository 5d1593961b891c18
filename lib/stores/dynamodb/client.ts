import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';

/** What the store uses of the AWS SDK v3's `DynamoDBClient` or `DynamoDBDocumentClient`. */
export interface DynamoDbClient {
  send(command: object): Promise<unknown>;
}

export function checkClient(client: unknown): void {
  const { send, config } = Object(client) as { send?: unknown; config?: { serviceId?: string } };
  // Early releases of the SDK spell it in lower case.
  if (typeof send === 'function' && /^dynamodb$/i.test(config?.serviceId ?? 'DynamoDB')) return;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'DynamoDbStore.client',
    value: typeof client === 'string' ? HIDDEN : client,
    fix: 'Pass a client of the AWS SDK v3 first, as in new DynamoDbStore(new DynamoDBClient()).',
  });
}

/** By name, since an app may hold several copies of the SDK's classes. */
export function isNamed(error: unknown, name: string): boolean {
  return (error as Error | undefined)?.name === name;
}

/** For `catch`: gives undefined for the error of that name, and throws any other. */
export function ignoring(name: string): (error: unknown) => undefined {
  return (error) => {
    if (!isNamed(error, name)) throw error;
  };
}
