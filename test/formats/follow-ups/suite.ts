import { execFileSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { resolve } from 'node:path';
import { describe, expect, it } from '@jest/globals';
import express from 'express';
import { listen } from '../../support/plain.js';
import { collect } from '../../support/shop.js';
import { IS_LONG_RUN } from '../../support/tier.js';
import { afterTest, logger } from '../../support/tools.js';
import { readFixture, type Database } from '../frozen/fixture.js';
import {
  CLOSED_KEYS,
  KEYS,
  MODULES,
  runShop,
  withoutData,
  writeShop,
  type FollowUpFixture,
} from './scenario.js';

/** The folders of test/fixtures that the recorder has written. */
const RELEASES = ['v1-follow-ups'];

/** The last release that knows no follow-ups. */
const OLD = '426fe0e';

const UNDONE = '410 IDEMPOTENCY_UNDONE';
const SOLD_OUT = '409 Sold out. again';

async function answersTo(keys: string[], send) {
  const answers = {};
  for (const key of keys) {
    const { status, text, replayed } = await send({ key });
    const { code, message } = status < 400 ? { code: text, message: '' } : JSON.parse(text);
    answers[key] = `${status} ${code ?? message}${replayed ? ' again' : ''}`;
  }
  return answers;
}

export function describeFrozenFollowUps(database: Database) {
  describe.each(Object.entries(MODULES))('follow-ups, %s', (name, module) => {
    it.each(RELEASES)('of %s are run, and their keys answer a retry', async (release) => {
      const fixture = readFixture(`test/fixtures/${release}`, database.name) as FollowUpFixture;
      await database.create!(fixture.schema!);
      await database.newStore().migrate!();
      const shop = await runShop(database, module, fixture.scenarios[name]);
      const data = [
        ...['refund-failed', 'thrown', 'failure', 'mark'].map((key) => ({ for: key })),
        undefined,
        { id: 1n, at: new Date(0) },
      ];
      expect({
        ran: withoutData(shop.ran),
        data: shop.ran.map((call) => call.data),
        answers: await answersTo(
          KEYS.filter((key) => key !== 'held'),
          shop.send,
        ),
        runs: shop.runs,
        failed: (await collect(shop.service.list({ state: 'failed' }))).map(({ key }) => key),
      }).toEqual({
        ran: fixture.ran[name],
        data: expect.arrayContaining(data),
        answers: {
          undone: UNDONE,
          'refund-failed': UNDONE,
          'closed-failure': SOLD_OUT,
          'closed-mark': UNDONE,
          committed: '200 ok again',
          thrown: UNDONE,
          'no-value': UNDONE,
          failure: SOLD_OUT,
          mark: UNDONE,
        },
        runs: 0,
        failed: ['held'],
      });
    });

    // It needs the repository's history.
    if (!IS_LONG_RUN) return;
    it(`close their keys for an instance of ${OLD} too`, async () => {
      await database.create!({});
      await database.newStore().migrate!();
      await writeShop(database, module);
      const { createIdempotency } = await importOld('core');
      const store = database.newStore(await importOld(`stores/${database.name}/index`));
      const old = createIdempotency({ ...module, store, logger });
      afterTest(() => old.close());
      let runs = 0;
      const { send } = await listen(
        express().use(express.json(), old.middleware(), (_req, res) => res.send(`run ${++runs}`)),
      );
      expect(await answersTo([...CLOSED_KEYS, 'mark', 'committed', 'new'], send)).toEqual({
        undone: '500 IDEMPOTENCY_RECORD_UNREADABLE',
        'refund-failed': '500 IDEMPOTENCY_RECORD_UNREADABLE',
        'closed-failure': SOLD_OUT,
        'closed-mark': '410 IDEMPOTENCY_RESULT_UNAVAILABLE',
        mark: '410 IDEMPOTENCY_RESULT_UNAVAILABLE',
        committed: '200 ok again',
        new: '200 run 1',
      });
    }, 90_000);
  });
}

/** Inside the repository, the old source finds the drivers. */
function importOld(path: string) {
  const folder = resolve('build', OLD);
  mkdirSync(folder, { recursive: true });
  const input = execFileSync('git', ['archive', OLD, 'lib'], { maxBuffer: Infinity });
  execFileSync('tar', ['-x', '-C', folder], { input });
  return import(`${folder}/lib/${path}.ts`);
}
