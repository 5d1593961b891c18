// Jest runs this for record.js, with the library's name mapped to the build that is being frozen.
import { mkdirSync } from 'node:fs';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { MYSQL } from '../../support/servers/mysql.js';
import { Stage } from './attempts.js';
import { DynamoDb, Mongo, Mysql, Postgres, Redis } from './databases.js';
import { writeFixture, type Database, type Fixture } from './fixture.js';
import { SCENARIOS } from './scenarios.js';
import { compareAndSetTexts } from './texts.js';

const folder = process.env.FIXTURE_FOLDER!;

const DATABASES: Database[] = [
  compareAndSetTexts(),
  new Redis(),
  new Postgres(),
  new Mysql(MYSQL),
  new Mongo(),
  new DynamoDb(),
];

for (const database of DATABASES) {
  describe(database.name, () => {
    const scenarios = Object.entries(SCENARIOS).filter(
      ([, { only }]) => only?.includes(database.name) ?? true,
    );
    const fixture: Fixture = { recordedAt: new Date(), schema: undefined, scenarios: {} };

    beforeAll(async () => {
      await database.start?.();
      await database.newStore().migrate?.();
      fixture.recordedAt = new Date();
      fixture.schema = await database.schema?.();
    }, 90_000);
    afterAll(() => database.stop?.());

    it.each(scenarios)('stores %s', async (name, scenario) => {
      const rows = await new Stage(database, scenario).write();
      expect(rows).not.toEqual({});
      fixture.scenarios[name] = rows;
    });

    it('has every scenario, and is written', () => {
      expect(Object.keys(fixture.scenarios)).toEqual(scenarios.map(([name]) => name));
      mkdirSync(folder, { recursive: true });
      writeFixture(folder, database.name, fixture);
    });
  });
}
