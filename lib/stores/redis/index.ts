export type { RedisClient } from './ioredis.driver.js';
export type { NodeRedisClient } from './node-redis.driver.js';
export { RedisStore, type RedisStoreOptions } from './redis.store.js';
