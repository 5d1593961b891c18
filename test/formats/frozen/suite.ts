import { beforeAll, describe, expect, it } from '@jest/globals';
import type { IdempotencyService } from 'nestjs-idempotency';
import { Stage, type Changes } from './attempts.js';
import { readFixture, yearsTo, type Database, type Fixture, type Rows } from './fixture.js';
import { SCENARIOS } from './scenarios.js';

/** The folders of test/fixtures that the recorder has written. */
const RELEASES = ['v1-426fe0e'];

const BY_REF = { from: 'ref' } as const;

function eachRelease(database: Database, suite: (fixture: Fixture) => void) {
  describe.each(RELEASES)('%s', (release) =>
    suite(readFixture(`test/fixtures/${release}`, database.name)),
  );
}

/** Loads each scenario's frozen rows, and uses them through the public API. */
export function describeFrozen(database: Database) {
  eachRelease(database, ({ recordedAt, schema = {}, scenarios }) => {
    beforeAll(async () => database.create?.(schema));

    describe.each(Object.entries(scenarios))('%s', (name, rows) => {
      const { ref, listed, filter, steps = [], meanwhile, retry, isReadOnly } = SCENARIOS[name];
      const stage = new Stage(database, SCENARIOS[name]);

      it('is found, and answers a retry', async () => {
        await database.load(rows);
        const service = stage.service();
        if (listed) {
          const { state, years } = listed;
          expect(await inspection(service, ref, recordedAt)).toEqual({ state, years, steps });
          if (database.newStore().list) {
            expect(await listing(service, filter, recordedAt)).toEqual([{ ref, ...listed }]);
          }
        }
        const changes = meanwhile && afterFirstClaim(() => meanwhile(service, ref));
        expect(await stage.call('retry', changes)).toStrictEqual(retry);
      });

      it('is forgotten, with its steps', async () => {
        await database.load(rows);
        const service = stage.service();
        const wasThere = await service.forget(ref, BY_REF);
        const left = await service.inspect(ref, BY_REF);
        const { runs } = await stage.call('retry');
        expect({ wasThere, left, runs }).toEqual({
          wasThere: true,
          left: undefined,
          runs: retry.runs.includes('email') ? ['charge', 'email'] : ['pay'],
        });
      });

      // During a deploy, instances of that release read what this version writes.
      if (isReadOnly) return;
      it('is still written in that shape', async () => {
        const written = shapes(database, await stage.write(), new Date());
        expect(written).toEqual(expect.arrayContaining(shapes(database, rows, recordedAt)));
      });
    });
  });
}

/** Tables may be added, but those that a release has made must stay as they are. */
export function describeFrozenSchema(database: Database) {
  eachRelease(database, ({ schema = {}, scenarios }) => {
    it('has the schema that migrate() still makes', async () => {
      await database.create!({});
      await database.newStore().migrate!();
      expect(await database.schema!()).toEqual(expect.objectContaining(schema));
    });

    it('keeps its schema and its rows through migrate(), and gives no warning', async () => {
      const rows = scenarios['a renewed key'];
      await database.create!(schema);
      await database.load(rows);
      const store = database.newStore();
      await store.migrate!();
      expect({
        schema: await database.schema!(),
        rows: await database.dump(),
        warnings: await store.check!(),
      }).toEqual({
        schema: expect.objectContaining(schema),
        rows: expect.objectContaining(rows),
        warnings: [],
      });
    });
  });
}

async function inspection(service: IdempotencyService, ref: string, since: Date) {
  const found = await service.inspect(ref, BY_REF);
  return {
    state: found?.state,
    years: found?.expiresAt && yearsTo(found.expiresAt, since),
    steps: found?.steps.map(({ name, state }) => `${name} ${state}`),
  };
}

async function listing(service: IdempotencyService, filter, since: Date) {
  const keys: object[] = [];
  for await (const { ref, process, key, state, expiresAt } of service.list(filter)) {
    keys.push({ ref, process, key, state, years: yearsTo(expiresAt, since) });
  }
  return keys;
}

function afterFirstClaim(action: () => Promise<unknown>): Changes {
  let done: Promise<unknown> | undefined;
  return {
    methods: (store) => ({
      claim: (key, claim) => store.claim(key, claim).finally(() => (done ??= action())),
    }),
  };
}

function shapes(database: Database, tables: Rows, since: Date) {
  return Object.entries(tables).flatMap(([table, rows]) =>
    rows.map((row) => ({ table, ...database.shapeOf(row, since) })),
  );
}
