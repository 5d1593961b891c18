import { randomInt } from 'node:crypto';
import { MongoClient, type ClientSession } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { charge } from '../../../sample/payments/fake-provider.js';
import { openTransactionsOf, startMongo } from '../../support/servers/mongodb.js';
import type { AppSettings, Backend, Client } from '../workloads.js';

/** MongoDB does not end a transaction when its connection closes, but after this many seconds. The default is 60. */
const LIFETIME = 10;

const ledgerIn = (client: MongoClient) =>
  client.db().collection<{ reference: string; charge: string }>('ledger');

export async function start(): Promise<Backend> {
  const flags = ['--setParameter', `transactionLifetimeLimitSeconds=${LIFETIME}`];
  const server = await startMongo({ flags });
  const { url } = server;
  await ask(url, (client) => new MongoStore(client.db()).migrate());
  await ask(url, (client) => client.db().createCollection('ledger'));

  return {
    server,
    url,
    ledger: {
      read: () =>
        ask(url, (client) =>
          ledgerIn(client)
            .find({}, { projection: { _id: 0 } })
            .toArray(),
        ),
      isCommit: (request) => request.includes('commitTransaction\0'),
      async listOpenTransactions() {
        const open = await ask(url, openTransactionsOf);
        return open
          .filter(({ appName }) => !hasExited(Number(appName)))
          .map((each) => JSON.stringify([each['lsid'], each['transaction'].parameters.txnNumber]));
      },
      // The server looks for them every half lifetime.
      orphanLifetime: LIFETIME * 1500,
    },
  };
}

export async function connect({ storeUrl, appUrl, providerUrl }: AppSettings): Promise<Client> {
  const client = new MongoClient(appUrl, { appName: String(process.pid) });
  return {
    store: new MongoStore(new MongoClient(storeUrl).db()),
    // The driver waits for ever on a command that it has written to a connection which had just closed.
    maxRunTime: 10_000,
    transaction: (work) =>
      client.withSession((session) =>
        session.withTransaction(work, { writeConcern: { w: 'majority' } }),
      ),
    async pay(payment, attempt) {
      const { id } = await attempt.step(
        'charge',
        () => charge(providerUrl, payment, attempt.deriveKey('charge')),
        { transactional: false },
      );
      const row = { entry: randomInt(2 ** 47), charge: id, ...payment };
      await ledgerIn(client).insertOne({ ...row }, { session: attempt.tx as ClientSession });
      return row;
    },
  };
}

function hasExited(pid: number): boolean {
  try {
    // Signal 0 only asks.
    return !process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === 'ESRCH';
  }
}

/** On a new client each time, which no earlier crash can have broken. */
function ask<T>(url: string, question: (client: MongoClient) => Promise<T>): Promise<T> {
  const client = new MongoClient(url);
  return question(client).finally(() => client.close());
}
