import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { keyValueStore, type IdempotencyStore } from 'nestjs-idempotency';
import { Connection } from './memcached-connection.js';

const THIRTY_DAYS = 30 * 24 * 60 * 60;
/** By default an item holds 1 MiB, so a longer value is stored in parts. */
const PART = 1_000_000;

/**
 * Start Memcached with -M, so that it refuses writes when it is full and evicts nothing. A restart loses every key.
 * If a connection breaks while it holds a lock, that key gets a 503 until the lock expires. A write that timed out
 * may still land after its lock is gone. The parts of a large result stay until they expire, even after `forget()`.
 */
export function memcachedStore(servers: string): IdempotencyStore {
  const memcached = new Connection(servers);
  const read = async (key: string) => (await memcached.ask((c) => c.get(key))).value?.toString();
  const remove = (key: string) => memcached.ask((c) => c.delete(key));

  const store = keyValueStore({
    get: async (key) => {
      const value = await read(key);
      if (!value?.startsWith('parts ')) return value;
      const [, id, count] = value.split(' ');
      const parts = await Promise.all(
        Array.from({ length: Number(count) }, (_, index) => read(`${id}:${index}`)),
      );
      if (parts.includes(undefined)) throw new Error('Memcached has lost a part of a result.');
      return parts.join('');
    },
    set: async (key, value, ttl) => {
      // Memcached counts whole seconds, and reads more than 30 days as a Unix time.
      const seconds = Math.ceil(ttl / 1000) + 1;
      const expires = seconds > THIRTY_DAYS ? Math.ceil(Date.now() / 1000) + seconds : seconds;
      const write = (at: string, text: string) =>
        memcached.ask((c) => c.set(at, text, { expires }));
      if (value.length <= PART) return write(key, value);

      // The key is written last, so that no reader finds half a result.
      const id = `part:${createHash('sha256').update(value).digest('hex')}`;
      const count = Math.ceil(value.length / PART);
      for (let index = 0; index < count; index++) {
        await write(`${id}:${index}`, value.slice(index * PART, (index + 1) * PART));
      }
      return write(key, `parts ${id} ${count}`);
    },
    delete: remove,
    lock: async (key, action) => {
      // The lock expires in case its holder dies. A holder that stalls for longer is not excluded.
      const take = () => memcached.ask((c) => c.add(`lock:${key}`, '', { expires: 20 }));
      while (!(await take())) await sleep(5);
      return action().finally(() => remove(`lock:${key}`));
    },
  });
  return { ...store, onShutdown: () => memcached.close() };
}
