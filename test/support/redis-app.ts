import { RedisStore } from 'nestjs-idempotency/redis';
import { startContext } from './apps.js';
import { LOOPBACK, until } from './servers/process.js';
import { ask } from './servers/redis.js';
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

export async function scriptCallsOf({ port }, action: () => Promise<unknown>) {
  await ask(port, 'config', 'resetstat');
  await action();
  return Number(/evalsha:calls=(\d+)/.exec(String(await ask(port, 'info', 'commandstats')))?.[1]);
}
