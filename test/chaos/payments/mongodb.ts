import { MongoClient } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import type { Receipt } from '../../../sample/payments/ledger.js';
import { openTransactionsOf, startMongo } from '../../support/servers/mongodb.js';
import type { Database } from './database.js';

export const mongodb: Database = {
  title: 'MongoDB',
  // A dead process's transaction holds its key until the server ends it, by default after a minute.
  start: () => startMongo({ flags: ['--setParameter', 'transactionLifetimeLimitSeconds=10'] }),
  isCommit: (request) => request.includes('commitTransaction\0'),

  async connect(appUrl, storeUrl) {
    // Here, so that the other databases' apps do not load Mongoose at each restart.
    const { connectMongoose } = await import('./mongoose.js');
    const store = new MongoStore(new MongoClient(storeUrl).db());
    await store.migrate();
    // The driver waits for ever on a command that it has written to a connection which had just closed.
    return { store, maxRunTime: 10_000, ...(await connectMongoose(appUrl)) };
  },

  readLedger: (url) =>
    ask(url, (client) =>
      client
        .db()
        .collection<Receipt>('ledger')
        .find({}, { projection: { _id: 0 } })
        .toArray(),
    ),

  /** Those of living processes: MongoDB does not end a transaction when its connection closes. */
  async countOpenTransactions(url) {
    const open = await ask(url, openTransactionsOf);
    return open.filter(({ appName }) => !hasExited(Number(appName))).length;
  },
};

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
