import { MongoClient } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { openTransactionsOf, startMongo, startReplicaSet } from '../../servers/mongodb.js';
import type { Server } from '../database.js';

export async function startMongoServer() {
  const { url, port } = await startMongo({
    flags: ['enableTestCommands=1', 'ttlMonitorSleepSecs=1'].flatMap((flag) => [
      '--setParameter',
      flag,
    ]),
  });
  return { ...(await serverAt(url)), port };
}

export async function startMongoReplicaSet() {
  const set = await startReplicaSet();
  const server = await serverAt(set.url);
  return { ...set, ...server, close: () => Promise.all([server.close(), set.close()]) };
}

async function serverAt(url: string) {
  const client = new MongoClient(url);
  const db = client.db();
  const effects = await db.createCollection('effects');

  const server = {
    url,
    // Emptied and used again, since MongoDB is slow to create a collection.
    async newStore({ table: collection = 'keys' } = {}) {
      const store = new MongoStore(db, { collection });
      await store.migrate();
      for (const name of [collection, `${collection}_commits`, `${collection}_outbox`]) {
        await db.collection(name).deleteMany();
      }
      return store;
    },
    effects: async () => (await effects.find().toArray()).map(({ name }) => name).sort(),
    clearEffects: () => effects.deleteMany(),
    openTransactions: async () => (await openTransactionsOf(client)).length,
    close: () => client.close(),
  } satisfies Server;
  return { ...server, client };
}
