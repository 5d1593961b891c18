// A follow-up's row goes through each library as a JSON text and a run of bytes.
import { format, inspect } from 'node:util';
import { expect, it, jest } from '@jest/globals';
import type { TransactionalStore } from '../../../lib/engine/store.js';
import { POSTGRES } from '../../support/databases/index.js';
import { describeLibrary, useServer } from '../../support/databases/suites.js';
import { claimOf } from '../../support/store-contract.js';
import { IS_LONG_RUN } from '../../support/tier.js';
import { afterTest, describeWith, failureOf } from '../../support/tools.js';

const libraries = IS_LONG_RUN ? (await import('./matrix.js')).COLUMNS[0].libraries : [];

const SECRET = Buffer.from('4242-secret-card');
const RECORD = Buffer.from('receipt');
const rowOf = (id: string, data: Buffer) => ({
  key: 'key',
  id,
  version: 'v1',
  name: `ü'"?$1\\😀`,
  dueIn: 0,
  state: JSON.stringify({ odd: `'?$1:name\\\0` }),
  data,
});

describeWith(POSTGRES.programs, 'follow-ups in a transaction on PostgreSQL', () => {
  const server = useServer(POSTGRES.start);
  async function newStore(table?: string) {
    const store = (await server().newStore({ table })) as TransactionalStore;
    afterTest(() => store.onShutdown?.());
    return store;
  }

  for (const [index, library] of [POSTGRES.driver, ...libraries].entries()) {
    describeLibrary<unknown>(library, server, (rig) => {
      it.each([
        ['no data', [Buffer.alloc(0)]],
        ['thousands of rows', Array.from({ length: 5000 }, (_, n) => Buffer.alloc(n % 5, n))],
      ])('commit with %s', async (_name, data) => {
        const store = await newStore();
        const rows = data.map((each, id) => rowOf(`${id}`, each));
        await rig.client.transaction((tx) => store.insertIn(tx, 'key', claimOf('t'), RECORD, rows));
        const textOf = ({ id, name, state, data }) =>
          [id, name, state, data.toString('hex')].join();
        expect((await store.outbox.read('key')).map(textOf).sort()).toEqual(
          rows.map(textOf).sort(),
        );
      });

      it('show their data in no error and no log', async () => {
        const store = await newStore(`refusing${index}`);
        await server().pool.query(`ALTER TABLE refusing${index}_outbox ADD CHECK (false)`);
        const printed: string[] = [];
        const keep = (...args: unknown[]) => printed.push(format(...args)) > 0;
        const spies = [
          ...(['log', 'info', 'warn', 'error', 'debug'] as const).map((level) =>
            jest.spyOn(console, level).mockImplementation(keep),
          ),
          ...[process.stdout, process.stderr].map((stream) =>
            jest.spyOn(stream, 'write').mockImplementation(keep),
          ),
        ];
        afterTest(() => spies.forEach((spy) => spy.mockRestore()));
        const client = await library.connect(server().url, 2, true);
        afterTest(() => client.close());
        const rows = [rowOf('a', SECRET), rowOf('b', SECRET)];
        const error = await failureOf(
          client.transaction((tx) => store.insertIn(tx, 'key', claimOf('t'), RECORD, rows)),
        );

        const log = printed.join('\n').replace(library.logsDetail ? /^DETAIL: .*/gm : /^$/, '');
        const shown = (log + inspect(error, { depth: null, showHidden: true })).replace(/\s/g, '');
        const start = SECRET.subarray(0, 9);
        const forms = [
          String(start),
          start.toString('hex'),
          start.toString('base64'),
          start.join(),
        ];
        expect({ error: shown, leaks: forms.filter((form) => shown.includes(form)) }).toEqual({
          error: expect.stringContaining('_outbox_check'),
          leaks: [],
        });
      });
    });
  }
});
