import { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency/redis';
import { startContext } from './apps.js';
import { LOOPBACK, until } from './servers/process.js';
import { afterTest } from './tools.js';

export const at = ({ port }) => ({ host: LOOPBACK, port });

/** A store on a client of either driver. Both are closed after the test. */
export function storeOn(client, options = {}) {
  client.on('error', () => undefined);
  afterTest(() => (client.destroy ? client.destroy() : client.disconnect()));
  const store = new RedisStore(client, options);
  afterTest(() => store.onShutdown());
  return store;
}

/** An app whose `call` returns how often it has run. */
export async function appOn(client, options = {}, module = {}) {
  const store = storeOn(client, options);
  const context = await startContext({ module: { store, storeTimeout: '1s', ...module } });
  const counter = { runs: 0 };
  const call = (key = 'key') =>
    context.service.execute(key, () => ++counter.runs, { process: 'default' });
  return Object.assign(counter, context, {
    call,
    client,
    store,
    eventually: (key?) => until('the store', () => call(key)),
  });
}

/** What an action costs Redis: how many scripts and WAITs it ran, and how often it read a socket. */
export async function trafficOf({ port }, action: () => Promise<unknown>) {
  const admin = new Redis(port, LOOPBACK);
  afterTest(() => admin.disconnect());
  await admin.config('RESETSTAT');
  await action();
  const info = await admin.info('all');
  const count = (name: string) => Number(new RegExp(`${name}(\\d+)`).exec(info)?.[1] ?? 0);
  return {
    scripts: count('evalsha:calls=') + count('eval:calls='),
    waits: count('wait:calls='),
    // The last read was of INFO.
    reads: count('total_reads_processed:') - 1,
  };
}
