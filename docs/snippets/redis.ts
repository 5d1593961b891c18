import { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency/redis';
import { createClient } from 'redis';

export function overIoredis(url: string): { client: Redis; store: RedisStore } {
  const client = new Redis(url);
  const store = new RedisStore(client, { prefix: 'orders:' });
  return { client, store };
}

export async function overNodeRedis(
  url: string,
): Promise<{ client: { destroy(): void }; store: RedisStore }> {
  const client = await createClient({ url }).on('error', console.error).connect();
  const store = new RedisStore(client, { prefix: 'orders:' });
  return { client, store };
}

export function behindTwemproxy(url: string): { client: Redis; store: RedisStore } {
  // twemproxy closes a connection that sends INFO, CLIENT or HELLO.
  const client = new Redis(url, { enableReadyCheck: false, disableClientInfo: true, protocol: 2 });
  const store = new RedisStore(client, { batch: false });
  return { client, store };
}
