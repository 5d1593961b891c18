// The manual's client against the sample, both with no option set, through a kill. It waits out the default
// lease, so main.ts runs it beside the workloads.
import { deepStrictEqual } from 'node:assert';
import { postOnce } from '../../docs/snippets/client.js';
import { FakeProvider } from '../../sample/payments/fake-provider.js';
import { startPostgres } from '../support/servers/postgres.js';
import { LOOPBACK, startNode, stopPrograms, until } from '../support/servers/process.js';
import { now } from './history.js';
import { query } from './stores/postgres.js';

const CLIENTS = 20;

// It answers no charge until the app is dead.
const provider = Object.assign(new FakeProvider(), { latency: 600_000 });
try {
  const { url } = await startPostgres();
  const unset = { LEASE: '', UNDO_AFTER: '', API_KEYS: '', REDIS_URL: '', RABBITMQ_URL: '' };
  const env = { ...unset, DATABASE_URL: url, PROVIDER_URL: await provider.listen() };
  const app = await startNode('build/sample/main.js', env);
  const answers = Array.from({ length: CLIENTS }, (_, number) =>
    postOnce(`http://${LOOPBACK}:${app.port}/checkout`, { customer: `c${number}`, item: 'book' }),
  );
  await until('the charges', () => provider.charges.size === CLIENTS);
  await app.stop('SIGKILL');
  const killedAt = now();
  provider.latency = 0;
  await app.start();

  const statuses = (await Promise.all(answers)).map(({ status }) => status);
  const seconds = Math.round((now() - killedAt) / 1000);
  const orders = await query(url, 'SELECT charge FROM orders');
  deepStrictEqual(
    { statuses, paid: orders.map(({ charge }) => charge).sort(), refunds: provider.refunds.size },
    {
      statuses: Array(CLIENTS).fill(201),
      paid: [...provider.charges.values()].map(({ id }) => id).sort(),
      refunds: 0,
    },
  );
  console.log(`${CLIENTS} of the manual's clients had their orders ${seconds} s after a kill`);
} finally {
  provider.onApplicationShutdown();
  await stopPrograms();
}
