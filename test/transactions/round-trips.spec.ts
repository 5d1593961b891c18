// The figures of the manual's table, counted on the wire. The library contract counts them for each ORM.
import { describe, expect, it } from '@jest/globals';
import { MongoClient } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { startRoute } from '../support/apps.js';
import { MONGODB, MYSQL_DATABASES, POSTGRES } from '../support/databases/index.js';
import { useServer } from '../support/databases/suites.js';
import { instanceOn } from '../support/instances.js';
import { countingWayTo } from '../support/round-trips.js';
import { Shop } from '../support/shop.js';
import { afterTest, describeWith } from '../support/tools.js';

const insert = (tx) => tx.query(`INSERT INTO effects (name) VALUES ('order')`);

function openMongo(url: string) {
  const client = new MongoClient(url, { heartbeatFrequencyMS: 60_000 });
  afterTest(() => client.close());
  return new MongoStore(client.db());
}

const CASES = [
  {
    database: POSTGRES,
    open: (url) => new PostgresStore(url),
    write: insert,
    expected: { plain: 2, transactional: 5, threeSteps: 8 },
    added: { followUps: 0, afterCommit: 0, undo: 0 },
  },
  {
    database: MYSQL_DATABASES[0],
    open: (url) => new MysqlStore(url),
    write: insert,
    expected: { plain: 3, transactional: 9, threeSteps: 9 },
    added: { followUps: 1, afterCommit: 1, undo: 4 },
  },
  {
    database: MONGODB,
    open: openMongo,
    write: (session) => session.client.db().collection('effects').insertOne({}, { session }),
    expected: { plain: 2, transactional: 5, threeSteps: 8 },
    added: { followUps: 1, afterCommit: 1, undo: 3 },
  },
];

for (const { database, open, write, expected, added } of CASES) {
  describeWith(database.programs, `round trips to ${database.name}`, () => {
    const server = useServer(async () => database.start());

    async function start() {
      const way = await countingWayTo(server().url);
      const store = open(way.url);
      await store.migrate();
      return { way, store };
    }

    async function startCounting() {
      const { way, store } = await start();
      const { service } = instanceOn(store);
      afterTest(() => service.close());
      const count = (work, transactional = false) =>
        way.roundTrips(
          (key) =>
            service.execute(key, work, {
              process: expect.getState().currentTestName!,
              transactional,
            }),
          () => service.runFollowUps(),
        );
      return { service, count };
    }

    it('of a call', async () => {
      const { count } = await startCounting();
      expect({
        plain: await count(() => 1),
        transactional: await count(({ tx }) => write(tx).then(() => 1), true),
        threeSteps: await count(async (attempt) => {
          for (const name of ['reserve', 'charge', 'ship']) await attempt.step(name, () => name);
        }),
      }).toEqual(expected);
    });

    it('that follow-ups add before the answer', async () => {
      const { service, count } = await startCounting();
      const checkout = ({ undo = undefined as string | undefined, event = '' } = {}) =>
        count(async (attempt) => {
          await attempt.step('charge', () => 1, { transactional: false, undo });
          await write(attempt.tx);
          if (event) await attempt.afterCommit(event, 1);
        }, true);
      const withNone = await checkout();
      new Shop().register(service);
      const unused = await checkout();
      expect({
        followUps: unused - withNone,
        afterCommit: (await checkout({ event: 'paid' })) - unused,
        undo: (await checkout({ undo: 'refund' })) - unused,
      }).toEqual(added);
    });

    describe('of a transactional route', () => {
      if (database !== POSTGRES) return;
      it('are one more, for its response', async () => {
        const { way, store } = await start();
        const app = await startRoute('Express', ({ attempt }) => write(attempt.tx).then(() => 1), {
          options: { transactional: true },
          module: { store },
        });
        expect(await way.roundTrips((key) => app.send({ key }))).toBe(6);
      });
    });
  });
}
