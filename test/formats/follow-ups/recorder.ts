// Jest runs this for frozen/record.js, with the library's name mapped to the build that is being frozen.
import { mkdirSync } from 'node:fs';
import { expect, it } from '@jest/globals';
import { MYSQL } from '../../support/servers/mysql.js';
import { afterTest } from '../../support/tools.js';
import { Mongo, Mysql, Postgres } from '../frozen/databases.js';
import { writeFixture } from '../frozen/fixture.js';
import { MODULES, runShop, withoutData, writeShop, type FollowUpFixture } from './scenario.js';

const folder = process.env.FIXTURE_FOLDER!;

it.each([new Postgres(), new Mysql(MYSQL), new Mongo()])(
  'freezes the follow-ups of $name',
  async (database) => {
    await database.start();
    afterTest(() => database.stop());
    await database.newStore().migrate();
    const schema = await database.schema();
    const fixture: FollowUpFixture = { recordedAt: new Date(), schema, scenarios: {}, ran: {} };
    for (const [name, module] of Object.entries(MODULES)) {
      const rows = (fixture.scenarios[name] = await writeShop(database, module));
      const { app, ran } = await runShop(database, module, rows);
      await app.close();
      expect(ran).not.toEqual([]);
      fixture.ran[name] = withoutData(ran);
    }
    mkdirSync(folder, { recursive: true });
    writeFixture(folder, database.name, fixture);
  },
  120_000,
);
