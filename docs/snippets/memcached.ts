import { setTimeout as sleep } from 'node:timers/promises';
import type { Client } from 'memjs';
import { keyValueStore, type IdempotencyStore } from 'nestjs-idempotency';

const THIRTY_DAYS = 30 * 24 * 60 * 60;

export function memcachedStore(client: Client): IdempotencyStore {
  return keyValueStore({
    get: async (key) => (await client.get(key)).value,
    set: (key, value, ttl) => {
      // Memcached counts whole seconds, and reads more than 30 days as a Unix time.
      const seconds = Math.ceil(ttl / 1000) + 1;
      const expires = seconds > THIRTY_DAYS ? Math.ceil(Date.now() / 1000) + seconds : seconds;
      return client.set(key, value, { expires });
    },
    delete: (key) => client.delete(key),
    lock: async (key, action) => {
      // The lock expires in case its holder dies. A holder that stalls for longer is not excluded.
      while (!(await client.add(`lock:${key}`, '', { expires: 10 }))) await sleep(5);
      return action().finally(() => client.delete(`lock:${key}`));
    },
  });
}
