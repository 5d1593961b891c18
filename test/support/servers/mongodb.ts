import { MongoClient } from 'mongodb';
import { findProgram, freePort, LOOPBACK, scratchFolder, startServer } from './process.js';

export const MONGOD = findProgram('.tools/mongodb-8/bin/mongod') ?? 'mongod';

/** A replica set of one member, or a standalone server. `stop()` is a crash. */
export async function startMongo({ standalone = false, flags = [] as string[] } = {}) {
  const port = await freePort();
  // Direct, so that a client which is given a proxy's port does not find its way round the proxy.
  const url = `mongodb://${LOOPBACK}:${port}/app?directConnection=true`;
  const ready = async () => {
    const client = new MongoClient(url, { serverSelectionTimeoutMS: 500 });
    try {
      const admin = client.db('admin');
      const { isWritablePrimary, setName } = await admin.command({ hello: 1 });
      if (!standalone && !setName) {
        const members = [{ _id: 0, host: `${LOOPBACK}:${port}` }];
        await admin.command({ replSetInitiate: { _id: 'test', members } });
      }
      return isWritablePrimary;
    } finally {
      await client.close();
    }
  };
  const args = [
    ...['--dbpath', scratchFolder(), '--bind_ip', LOOPBACK, '--port', String(port)],
    ...['--nounixsocket', '--quiet', '--wiredTigerCacheSizeGB', '0.25'],
    ...['--setParameter', 'diagnosticDataCollectionEnabled=false'],
    ...(standalone ? [] : ['--replSet', 'test']),
    ...flags,
  ];
  return Object.assign(await startServer(MONGOD, port, args, { ready }), { url });
}

/** The server's open transactions, each with the `appName` of its client. */
export function openTransactionsOf(client: MongoClient) {
  const stages = [
    { $currentOp: { allUsers: true, idleSessions: true } },
    { $match: { 'transaction.parameters.autocommit': false } },
  ];
  return client.db('admin').aggregate<{ appName?: string }>(stages).toArray();
}
