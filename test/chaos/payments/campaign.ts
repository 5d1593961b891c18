import { setTimeout as sleep } from 'node:timers/promises';
import { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { startProxy, type Proxy } from '../../support/servers/proxy.js';
import type { Operation } from '../history.js';
import type { Plan } from '../redis.campaign.js';
import { Rig, type Injector } from '../rig.js';
import { report, type Round } from './checker.js';
import { DATABASES } from './databases.js';
import { networkFaults } from './network-faults.js';

const LEASE = 1000;
/** Milliseconds between two new payments. */
const PACE = 15;
/** How many clients send the keys once more at the end. */
const CLIENTS = 16;

/** Returns how much went wrong. For the control, which lacks `transactional: true`, only second rows count. */
export async function paymentsCampaign(
  plan: Plan,
  name: string,
  isControl: boolean,
): Promise<number> {
  const database = DATABASES[name];
  const server = await database.start();
  const [appProxy, storeProxy] = [await startProxy(server.port), await startProxy(server.port)];
  const through = ({ port }: Proxy) => Object.assign(new URL(server.url), { port }).href;
  const provider = Object.assign(new FakeProvider(), { latency: 20 });
  await provider.onModuleInit();
  let rig: Rig | undefined;

  try {
    const payments = {
      database: name,
      appUrl: through(appProxy),
      storeUrl: through(storeProxy),
      providerUrl: provider.url,
      isControl,
    };
    rig = await Rig.start(
      { seed: plan.seed, lease: LEASE, storeTimeout: 1000, payments },
      'payments/app.js',
    );

    const crash: [string, Injector] = [
      'database crash',
      () => server.stop().then(() => server.start()),
    ];
    const usual = Object.entries({
      ...rig.processFaults,
      ...networkFaults(appProxy, storeProxy, database),
    });
    const { only } = plan;
    const kinds = only
      ? [...usual, crash].filter(([fault]) => only.some((part) => fault.includes(part)))
      : usual;
    if (kinds.length === 0) throw new Error('--only matches no fault.');
    const schedule = Array.from({ length: plan.faults }, (_, index) => kinds[index % kinds.length]);
    schedule.splice(Math.floor(plan.faults / 2), 0, crash);

    const rounds: Round[] = [];
    for (const [fault, injector] of schedule) {
      const due = Math.round((plan.size * (rounds.length + 1)) / schedule.length);
      const operations = await payThrough(rig, fault, injector, due - rig.operations.length);
      // After every fault, because the next cut or kill would close a transaction that had leaked.
      const leftOpen = await settled(() => database.countOpenTransactions(server.url));
      rounds.push({ fault, operations, leftOpen });
    }

    await sendAllAgain(rig);
    rounds.at(-1)!.leftOpen = await settled(() => database.countOpenTransactions(server.url));
    const rows = await database.readLedger(server.url);
    const traces = !isControl || Boolean(process.env.CHAOS_TRACE);
    const totals = report(rounds, rows, [...provider.charges.values()], traces);
    return isControl
      ? totals['two or more rows']
      : Object.values(totals).reduce((sum, each) => sum + each);
  } finally {
    rig?.close();
    appProxy.close();
    storeProxy.close();
    provider.onApplicationShutdown();
  }
}

function sentFor({ id }: Operation) {
  return { path: '/payments', key: id, body: { reference: id, amount: 100 } };
}

/** Makes `count` payments with the fault in their middle, and waits until each has its answer. */
async function payThrough(
  rig: Rig,
  fault: string,
  injector: Injector,
  count: number,
): Promise<Operation[]> {
  const first = rig.operations.length;
  const pending: Promise<void>[] = [];
  const payUpTo = async (limit: number) => {
    while (pending.length < limit) {
      await sleep(PACE);
      const operation = { id: `payment-${rig.operations.length}`, isStrict: false, exchanges: [] };
      rig.operations.push(operation);
      pending.push(rig.perform(operation, sentFor(operation)));
    }
  };

  await rig.inject(fault, async (instance) => {
    await payUpTo(count / 2);
    await Promise.all([payUpTo(count), injector(instance)]);
  });
  await Promise.all(pending);
  return rig.operations.slice(first);
}

/** Finds a record that the database has lost since its first answer. */
async function sendAllAgain(rig: Rig): Promise<void> {
  const queue = rig.operations.values();
  const client = async () => {
    for (const operation of queue) await rig.ask(operation, sentFor(operation), -1);
  };
  await Promise.all(Array.from({ length: CLIENTS }, client));
}

/** Gives a count a lease's time to reach zero, since a rollback may still be on its way. */
export async function settled(count: () => Promise<number>): Promise<number> {
  if ((await count()) === 0) return 0;
  await sleep(LEASE);
  return count();
}
