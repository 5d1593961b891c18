export type { RedisClient } from './client.js';
export { RedisStore, type RedisStoreOptions } from './redis.store.js';
