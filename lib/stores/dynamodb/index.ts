export { DynamoDbStore, type DynamoDbClient, type DynamoDbStoreOptions } from './dynamodb.store.js';
