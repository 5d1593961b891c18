// What may differ between releases of the driver. The ecosystem tier runs it on the old one.
import { expect, it } from '@jest/globals';
import { MongoClient, type MongoClientOptions } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { brokenCases, claimOf } from '../support/store-contract.js';
import { afterTest } from '../support/tools.js';

export const RECORD = Buffer.from('secret receipt');

/** An outbox row that is due. */
export function rowOf(id: string, fields = {}) {
  return {
    key: 'joined',
    id,
    version: 'v',
    name: '$paid',
    dueIn: -1,
    state: '{}',
    data: RECORD,
    ...fields,
  };
}

export function connect(url: string, options: MongoClientOptions = {}, Client = MongoClient) {
  const client = new Client(url, options);
  afterTest(() => client.close());
  return client;
}

/** With its connections open, so that the contract's short leases do not pay for them. */
export async function warmStore(client: MongoClient, collection?: string) {
  const store = new MongoStore(client.db(), { collection });
  await store.migrate();
  await Promise.all(Array.from({ length: 10 }, () => store.get('')));
  return store;
}

export function keepsTheContract(url: () => string, Client = MongoClient) {
  it('keeps the contract', async () => {
    const newStore = () => warmStore(connect(url(), { maxPoolSize: 10 }, Client));
    expect(await brokenCases(await newStore(), await newStore(), 500)).toEqual([]);
  });
}

/** `url` is that of a replica set. */
export function driverCases(url: () => string, Client = MongoClient) {
  keepsTheContract(url, Client);

  it("overrides the client's defaults and a collation", async () => {
    for (const name of ['collated', 'collated_commits', 'collated_outbox']) {
      await connect(url(), {}, Client)
        .db()
        .createCollection(name, { collation: { locale: 'en', strength: 1 } });
    }
    const defaults: MongoClientOptions = {
      w: 0,
      journal: false,
      readPreference: 'secondaryPreferred',
      readConcernLevel: 'available',
      promoteValues: false,
      promoteBuffers: false,
      ignoreUndefined: false,
      raw: true,
      maxPoolSize: 10,
      monitorCommands: true,
    };
    const client = connect(url(), defaults, Client);
    const sent = new Set<string>();
    client.on('commandStarted', ({ commandName, command }) => {
      const { writeConcern, readConcern, $readPreference } = command;
      const isOurs = String(command[commandName]).startsWith('collated');
      // What is in a transaction has the write concern of its commit.
      const isAlone = isOurs && command.autocommit === undefined && commandName !== 'listIndexes';
      if (!isAlone && commandName !== 'commitTransaction') return;
      // migrate() looks for strangers' documents, committed or not.
      if (command.filter?.$nor) return;
      const isSecondary = $readPreference?.mode.startsWith('secondary');
      sent.add(
        `${commandName} ${isSecondary ? 'secondary' : (writeConcern?.w ?? readConcern?.level)}`,
      );
    });
    const store = await warmStore(client, 'collated');
    const failures = await brokenCases(store, store, 500);
    const claim = claimOf('token');
    const key = 'joined';
    await store.claim(key, claim);
    const rows = [rowOf('a'), rowOf('B', { name: '$PAID' })];
    await store.transaction((session) => store.completeIn(session, key, claim, Buffer.of(1), rows));
    await store.replaceRecord(key, Buffer.of(1), { record: RECORD });
    const joined = await store.get(key);
    const { outbox } = store;
    await outbox.insert(rowOf('a', { key: 'JOINED', name: '$PAID', dueIn: 60_000 }));
    const ids = (found: { id: string }[]) => found.map(({ id }) => id);
    expect({
      removed: await outbox.remove(rowOf('a', { version: 'V' })),
      read: await outbox.read(key),
      due: ids(await outbox.due(['other', '$paid'], 10)),
      names: await outbox.names(),
      page: ids(await outbox.page({ key, id: 'B' })),
    }).toEqual({
      removed: false,
      read: rows.toReversed().map((row) => ({ ...row, dueIn: expect.any(Number) })),
      due: ['a'],
      names: ['$PAID', '$paid'],
      page: ['a'],
    });
    await store.delete(key);
    expect({ failures, sent: [...sent].sort(), joined }).toEqual({
      failures: [],
      sent: [
        'aggregate',
        'commitTransaction',
        'createIndexes',
        'delete',
        'distinct',
        'find',
        'update',
      ].map((name) => `${name} majority`),
      joined: { state: 'completed', fingerprint: '', record: RECORD },
    });
  });
}
