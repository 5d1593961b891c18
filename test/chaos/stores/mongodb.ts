import { randomInt } from 'node:crypto';
import { MongoClient, type ClientSession } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import type { Order, Stock } from '../../../sample/payments/tables.js';
import { openTransactionsOf, startMongo } from '../../support/servers/mongodb.js';
import { shopWith, STOCK } from '../shop.js';
import type { AppSettings, Backend, Client } from '../workloads.js';

/** MongoDB does not end a transaction when its connection closes, but after this many seconds. The default is 60. */
const LIFETIME = 10;

const ordersIn = (client: MongoClient) => client.db().collection<Order>('orders');
const stockIn = (client: MongoClient) => client.db().collection<Stock>('stock');

export async function start(): Promise<Backend> {
  const flags = ['--setParameter', `transactionLifetimeLimitSeconds=${LIFETIME}`];
  const server = await startMongo({ flags });
  const { url } = server;
  await ask(url, (client) => new MongoStore(client.db()).migrate());
  await ask(url, (client) => client.db().createCollection('orders'));
  await ask(url, (client) => stockIn(client).insertMany(structuredClone(STOCK)));

  return {
    server,
    url,
    ledger: {
      read: () =>
        ask(url, (client) =>
          ordersIn(client)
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

export async function connect({ storeUrl, appUrl }: AppSettings): Promise<Client> {
  const client = new MongoClient(appUrl, { appName: String(process.pid) });
  return {
    store: new MongoStore(new MongoClient(storeUrl).db()),
    // The driver waits for ever on a command that it has written to a connection which had just closed.
    maxRunTime: 10_000,
    transaction: (work) =>
      client.withSession((session) =>
        session.withTransaction(work, { writeConcern: { w: 'majority' } }),
      ),
    openShop: shopWith(async (session: ClientSession, order) => {
      const inStock = { item: order.item, units: { $gt: 0 } };
      const taken = await stockIn(client).updateOne(inStock, { $inc: { units: -1 } }, { session });
      if (taken.modifiedCount === 0) return undefined;
      const id = randomInt(2 ** 47);
      await ordersIn(client).insertOne({ id, ...order }, { session });
      return id;
    }),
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
