// What follow-ups need of a database store: its outbox, rows that commit with a record, and replaceRecord.
import { beforeEach, describe, expect, it } from '@jest/globals';
import { newToken, type Claim, type TransactionalStore } from '../../lib/engine/store.js';
import type { ListedRow, Outbox, OutboxRow } from '../../lib/follow-ups/outbox.js';
import { KeyLockedError } from '../../lib/stores/claim-rule.js';
import { DATABASES } from '../support/databases/index.js';
import { describeLibrary, useServer } from '../support/databases/suites.js';
import { until, within } from '../support/servers/process.js';
import { claimOf } from '../support/store-contract.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, describeWith, down, failureOf } from '../support/tools.js';

const HOUR = 3_600_000;
const [RECORD, OTHER] = [Buffer.from('receipt'), Buffer.from('another')];
const BYTES = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte));
const EMPTY = Buffer.alloc(0);

const rowOf = (id: string, fields: Partial<OutboxRow> = {}): OutboxRow => ({
  key: 'key',
  id,
  version: 'v1',
  name: 'paid',
  dueIn: 0,
  state: '{}',
  data: BYTES,
  ...fields,
});

const ODD_ROWS = [
  rowOf('a', { name: `zahlung "ü" \\ '?$1 😀`, state: JSON.stringify({ odd: `ü😀'\\\0?$1` }) }),
  rowOf('b', { data: EMPTY, dueIn: -HOUR }),
  rowOf('c', { state: JSON.stringify('x'.repeat(70_000)), dueIn: 90 * 24 * HOUR }),
  rowOf(`d'"\\%_?$1`.padEnd(64, '~'), { name: '😀'.repeat(50), data: Buffer.alloc(70_000, 7) }),
];

/** The time is rounded to hours, since the clock moves. */
const inHours = <Row extends ListedRow>(row: Row) => ({
  ...row,
  dueIn: Math.round(row.dueIn / HOUR) + 0,
});
const idsOf = (rows: ListedRow[]) => rows.map(({ id }) => id);

for (const database of DATABASES.filter(({ name }) => IS_LONG_RUN || name !== 'MariaDB')) {
  describeWith(database.programs, `on ${database.name}`, () => {
    const server = useServer(async () => database.start());

    describeLibrary(database.driver, server, (rig) => {
      let store: Required<TransactionalStore>, outbox: Outbox, claim: Claim;
      beforeEach(async () => {
        store = (await server().newStore()) as typeof store;
        ({ outbox } = store);
        claim = claimOf(newToken(), { fingerprint: 'print', ttl: HOUR });
        afterTest(() => store.onShutdown?.());
      });

      const read = async (key = 'key') =>
        (await outbox.read(key)).map(inHours).sort((a, b) => (a.id < b.id ? -1 : 1));
      const insertAll = (rows: OutboxRow[]) => Promise.all(rows.map((row) => outbox.insert(row)));
      const recordOf = async (key = 'key') => (await store.get(key))?.['record']?.toString();

      describe("a step's start", () => {
        const start = (slot: string, key: string, row?: OutboxRow) =>
          store.startStep({
            slot: { key: slot, claim: { ...claim, token: newToken() }, record: RECORD },
            key,
            claim: { ...claim, token: newToken() },
            row,
          });
        const stateOf = async (key) => (await store.get(key))?.state;

        it('writes its slot and its claim, and on PostgreSQL its row', async () => {
          const rows = database.name === 'PostgreSQL' ? [ODD_ROWS[0]] : [];
          expect({
            count: await start('slot', 'step', ODD_ROWS[0]),
            slot: await recordOf('slot'),
            step: await stateOf('step'),
            rows: await read(),
          }).toEqual({ count: 2 + rows.length, slot: 'receipt', step: 'running', rows });
        });

        it('says just what it has written, where some keys of a batch are taken', async () => {
          await Promise.all(['slot3', 'step6'].map((key) => store.complete(key, claim, OTHER)));
          const numbers = [0, 1, 1, 2, 3, 4, 5, 6, 7];
          const counts = await Promise.all(numbers.map((n) => start(`slot${n}`, `step${n}`)));
          for (const n of new Set(numbers)) {
            const count = counts.reduce((sum, each, at) => sum + (numbers[at] === n ? each : 0), 0);
            const written = [
              (await recordOf(`slot${n}`)) === 'receipt',
              (await stateOf(`step${n}`)) === 'running',
            ];
            expect({ n, written, count }).toEqual({
              n,
              written: [count > 0, count > 1],
              count: Math.min(count, 2),
            });
          }
          expect([counts[0], counts[4], await recordOf('step6')]).toEqual([2, 0, 'another']);
        });
      });

      describe('the outbox', () => {
        it('keeps each row as it was given, under its exact key', async () => {
          const others = ['KEY', 'key2', `'"\\%`.padEnd(200, '~')].map((key) =>
            rowOf('a', { key }),
          );
          await insertAll([...ODD_ROWS, ...others]);
          const keys = ['key', 'absent', 'key', ...others.map(({ key }) => key)];
          expect(await Promise.all(keys.map((key) => read(key)))).toEqual([
            ODD_ROWS.map(inHours),
            [],
            ODD_ROWS.map(inHours),
            ...others.map((row) => [row]),
          ]);
        });

        it('lets one of many racing inserts, updates and removals win', async () => {
          const versions = ['a', 'b', 'c', 'd', 'e', 'f'];
          const race = async (write: (version: string) => Promise<boolean>) => {
            const wins = await Promise.all(versions.map(write));
            return versions.filter((_, index) => wins[index]);
          };
          const inserted = await race((version) => outbox.insert(rowOf('a', { version })));
          const [first] = await read();
          const updated = await race((version) =>
            outbox.update(first, { version: `${version}2`, name: 'paid', state: '{}' }),
          );
          const [second] = await read();
          expect({
            inserted,
            updated: updated.map((version) => `${version}2`),
            staleRemoval: await outbox.remove(first),
            removals: (await race(() => outbox.remove(second))).length,
            lateUpdate: await outbox.update(second, rowOf('a')),
            left: await read(),
          }).toEqual({
            inserted: [first.version],
            updated: [second.version],
            staleRemoval: false,
            removals: 1,
            lateUpdate: false,
            left: [],
          });
        });

        it('changes only what an update names, and only in that row', async () => {
          const [row, sibling] = [rowOf('a', { dueIn: HOUR }), rowOf('b')];
          await insertAll([row, sibling]);
          const second = { version: 'v2', name: 'refund', state: '{"tries":1}' };
          const third = { ...second, version: 'v3', dueIn: 0, data: EMPTY };
          await outbox.update(row, second);
          const kept = await read();
          await outbox.update({ ...row, ...second }, third);
          expect({ kept, changed: await read() }).toEqual({
            kept: [inHours({ ...row, ...second }), sibling],
            changed: [{ ...row, ...third }, sibling],
          });
        });

        it('gives the longest due rows of each name that is asked for', async () => {
          await insertAll([
            ...[1, 3, 2].map((hours) => rowOf(`paid${hours}`, { dueIn: -hours * HOUR })),
            rowOf('now', { name: 'refund' }),
            rowOf('later', { name: 'refund', dueIn: HOUR }),
            rowOf('other', { name: 'Paid', dueIn: -9 * HOUR }),
          ]);
          const due = await outbox.due(['refund', 'paid', 'unknown'], 2);
          const { data: _, ...listed } = rowOf('now', { name: 'refund' });
          expect({
            paid: idsOf(due.filter(({ name }) => name === 'paid')),
            others: due.filter(({ name }) => name !== 'paid').map(inHours),
            timeLeft: due.filter(({ dueIn }) => !Number.isInteger(dueIn) || dueIn > 0),
            none: await outbox.due([], 2),
            names: (await outbox.names()).sort(),
          }).toEqual({
            paid: ['paid3', 'paid2'],
            others: [listed],
            timeLeft: [],
            none: [],
            names: ['Paid', 'paid', 'refund'],
          });
        });

        it('lists many rows in pages, each once and in order', async () => {
          const whenEmpty = { page: await outbox.page(), names: await outbox.names() };
          const ids = Array.from({ length: IS_LONG_RUN ? 2500 : 350 }, (_, n) => `${n}`).sort();
          const rows = ['K', 'k'].flatMap((key) => ids.map((id) => rowOf(id, { key })));
          await rig.client.transaction((tx) =>
            store.insertIn(tx, 'key', claim, RECORD, rows.toReversed()),
          );
          const pages = [await outbox.page()];
          while (pages.at(-1)!.length > 0) pages.push(await outbox.page(pages.at(-1)!.at(-1)));
          expect({ whenEmpty, listed: pages.flat().map(({ key, id }) => key + id) }).toEqual({
            whenEmpty: { page: [], names: [] },
            listed: rows.map(({ key, id }) => key + id),
          });
          expect(pages[0].length).toBeLessThan(rows.length);
        });
      });

      describe.each(['completeIn', 'insertIn'] as const)('the rows of %s', (method) => {
        const prepare = async (key = 'key') => method === 'completeIn' && store.claim(key, claim);
        const write = (tx: unknown, rows = ODD_ROWS, key = 'key') =>
          store[method](tx, key, claim, RECORD, rows);
        const outcome = async () => ({ record: await recordOf(), rows: await read() });

        it('appear with the record, and hold up no read or other write until then', async () => {
          await prepare();
          const during = await rig.client.transaction(async (tx) => {
            await write(tx);
            const look = async () => ({
              ...(await outcome()),
              listed: [await outbox.due(['paid'], 9), await outbox.names(), await outbox.page()],
              undo: await outbox.insert(rowOf('bb')),
              update: await outbox.update(rowOf('bb'), rowOf('bb', { version: 'v2' })),
              removal: await outbox.remove(rowOf('bb', { version: 'v2' })),
            });
            return within('the outbox', look, 5000);
          });
          expect({ during, after: await outcome() }).toEqual({
            during: { rows: [], listed: [[], [], []], undo: true, update: true, removal: true },
            after: { record: 'receipt', rows: ODD_ROWS.map(inHours) },
          });
        });

        it('do not commit if the record is refused, even if the app goes on', async () => {
          await store.claim('key', claimOf('heir'));
          await store.complete('key', claimOf('heir'), OTHER);
          let isWritten: boolean | undefined;
          await rig.client.transaction(async (tx) => (isWritten = await write(tx))).catch(() => {});
          expect({ isWritten, ...(await outcome()) }).toEqual({
            isWritten: false,
            record: 'another',
            rows: [],
          });
        });

        // The two methods share the rest.
        if (method === 'insertIn' && !IS_LONG_RUN) return;

        it('roll back with the record', async () => {
          await prepare();
          await failureOf(rig.client.transaction((tx) => write(tx).then(down)));
          expect(await outcome()).toEqual({ record: undefined, rows: [] });
        });

        it('are skipped if their transaction has inserted them already', async () => {
          await Promise.all([prepare('step'), prepare()]);
          const written = await rig.client.transaction(async (tx) => [
            await write(tx, [rowOf('a')], 'step'),
            await write(tx, [rowOf('a', { version: 'v2', data: OTHER }), rowOf('b')]),
          ]);
          expect({ written, ...(await outcome()) }).toEqual({
            written: [true, true],
            record: 'receipt',
            rows: [rowOf('a'), rowOf('b')],
          });
        });

        it.each(database.isolationLevels)(
          'commit under %s, beside rows of their key that are newer than the transaction',
          async (level) => {
            await prepare();
            let tries = 0;
            await rig.client.transaction(async (tx) => {
              tries++;
              await rig.pay(tx);
              await outbox.insert(rowOf('undo'));
              await outbox.update(rowOf('undo'), rowOf('undo', { version: 'v2' }));
              await write(tx, [rowOf('a')]);
            }, level);
            expect({ tries, record: await recordOf(), ids: idsOf(await read()) }).toEqual({
              tries: 1,
              record: 'receipt',
              ids: ['a', 'undo'],
            });
          },
        );

        it('do not make the transactions of two keys conflict, at the strictest level', async () => {
          await Promise.all([prepare('a'), prepare('b')]);
          let tries = 0;
          const transact = (work) =>
            rig.client.transaction((tx) => (tries++, work(tx)), database.isolationLevels.at(-1));
          const writeKey = (tx: unknown, key: string) => write(tx, [rowOf('a', { key })], key);
          await transact(async (first) => {
            await rig.pay(first);
            await writeKey(first, 'a');
            await within('the second', () => transact((second) => writeKey(second, 'b')), 5000);
          });
          expect({ tries, keys: (await outbox.page()).map(({ key }) => key) }).toEqual({
            tries: 2,
            keys: ['a', 'b'],
          });
        });
      });

      describe('replaceRecord', () => {
        async function complete(key = 'key', own = claim) {
          await store.claim(key, own);
          await store.complete(key, own, RECORD);
        }
        const hoursLeft = async () => Math.round((await store.timeLeft('key'))! / HOUR);

        it.each([
          ['by itself', () => complete()],
          [
            'in a transaction',
            async () => {
              await store.claim('key', claim);
              await rig.client.transaction((tx) => store.completeIn(tx, 'key', claim, RECORD));
            },
          ],
        ])('changes only what it names, of a key that was completed %s', async (_how, setUp) => {
          await setUp();
          const first = {
            stale: await store.replaceRecord('key', OTHER, { record: BYTES }),
            isReplaced: await store.replaceRecord('key', RECORD, { record: BYTES }),
            entry: await store.get('key'),
            hours: await hoursLeft(),
            isOwn: await store.renew('key', claim),
          };
          const change = { record: BYTES, token: 'closed', ttl: 90 * 24 * HOUR };
          const second = {
            isReplaced: await store.replaceRecord('key', BYTES, change),
            lateWrite: await store.complete('key', claim, RECORD),
            entry: await store.claim('key', claimOf('retry', { fingerprint: 'print' })),
            hours: await hoursLeft(),
          };
          const entry = { state: 'completed', fingerprint: 'print', record: BYTES };
          expect({ first, second }).toEqual({
            first: { stale: false, isReplaced: true, entry, hours: 1, isOwn: true },
            second: { isReplaced: true, lateWrite: false, entry, hours: 90 * 24 },
          });
        });

        it('leaves a key that is absent, unfinished or expired', async () => {
          await store.claim('running', claim);
          await complete('expired', { ...claim, ttl: 1 });
          await until('the key to expire', async () => !(await store.get('expired')));
          const replace = async (key: string, old: Buffer) => [
            await store.replaceRecord(key, old, { record: OTHER, ttl: HOUR }),
            (await store.get(key))?.state,
          ];
          expect({
            absent: await replace('absent', RECORD),
            running: await replace('running', EMPTY),
            expired: await replace('expired', RECORD),
          }).toEqual({
            absent: [false, undefined],
            running: [false, 'running'],
            expired: [false, undefined],
          });
        });

        /** A store may also say that the row is locked. */
        const tryToReplace = (record: Buffer) =>
          store.replaceRecord('key', RECORD, { record }).catch((error: unknown) => {
            if (error instanceof KeyLockedError) return false;
            throw error;
          });

        it('lets one of many racing calls win', async () => {
          await complete();
          const records = ['a', 'b', 'c', 'd', 'e', 'f'];
          const wins = await Promise.all(records.map((each) => tryToReplace(Buffer.from(each))));
          expect(records.filter((_, index) => wins[index])).toEqual([await recordOf()]);
        });

        it('does not wait for a transaction that has written the record', async () => {
          await store.claim('key', claim);
          const isReplaced = await rig.client.transaction(async (tx) => {
            await store.completeIn(tx, 'key', claim, RECORD);
            return within('an answer', () => tryToReplace(OTHER), 5000);
          });
          expect({ isReplaced, record: await recordOf() }).toEqual({
            isReplaced: false,
            record: 'receipt',
          });
        });
      });
    });
  });
}
