// An app's test, whose timers are fake and never tick. It prints what each store did.
import { syncBuiltinESMExports } from 'node:module';
import { mock } from 'node:test';
import { Redis } from 'ioredis';
import type { IdempotencyStore } from 'nestjs-idempotency/core';

mock.timers.enable();
syncBuiltinESMExports();
const { compareAndSetStore, createIdempotency, keyValueStore, MemoryStore } =
  await import('nestjs-idempotency/core');
const { RedisStore } = await import('nestjs-idempotency/redis');

const client = new Redis({ host: '127.0.0.1', port: Number(process.argv[2]) });
const rows = new Map<string, string>();
const stores: Record<string, IdempotencyStore> = {
  redis: new RedisStore(client),
  replicated: new RedisStore(client, {
    prefix: 'replicated:',
    waitForReplicas: 1,
    replicaTimeout: '10s',
  }),
  compareAndSet: compareAndSetStore<string>({
    read: (key) => (rows.has(key) ? { value: rows.get(key)!, version: rows.get(key)! } : undefined),
    write: (key, value, version) => rows.get(key) === version && !!rows.set(key, value),
    remove: (key, version) => rows.get(key) === version && rows.delete(key),
  }),
  keyValue: keyValueStore(new Map()),
  memory: new MemoryStore(),
};

const quiet = () => undefined;
const claim = { fingerprint: '', lease: 60_000, ttl: 60_000, mayTakeOver: false };
for (const [name, store] of Object.entries(stores)) {
  const idempotency = createIdempotency({ store, logger: { warn: quiet, error: quiet } });
  let runs = 0;
  const pay = () => idempotency.execute('key', () => ++runs, { process: 'default' });
  const values = [await pay(), await pay()];
  const race = await Promise.all(
    ['a', 'b'].map((token) => store.claim('race', { ...claim, token })),
  );
  for await (const _page of store.list?.('') ?? []);
  console.log(name, ...values, ...race.map(({ state }) => state).sort());
  await store.onShutdown?.();
}
client.disconnect();
