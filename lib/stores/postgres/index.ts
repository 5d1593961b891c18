export type { PostgresPool, PostgresResult } from './connection.js';
export { PostgresStore, type PostgresStoreOptions } from './postgres.store.js';
