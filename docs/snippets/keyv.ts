import KeyvRedis from '@keyv/redis';
import Keyv from 'keyv';
import { keyValueStore, type IdempotencyStore } from 'nestjs-idempotency';

export function keyvStore(url: string): IdempotencyStore {
  // Keyv and its adapter each hide failures, unless told to throw.
  const redis = new KeyvRedis(url, { throwOnErrors: true });
  const keyv = new Keyv(redis, { throwOnErrors: true });
  return { ...keyValueStore(keyv), onShutdown: () => redis.disconnect(true) };
}
