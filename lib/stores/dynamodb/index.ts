export type { DynamoDbClient } from './client.js';
export { DynamoDbStore, type DynamoDbStoreOptions } from './dynamodb.store.js';
