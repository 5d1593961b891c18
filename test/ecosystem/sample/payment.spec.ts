import { expect, it } from '@jest/globals';
import { expectReplay } from '../../support/apps.js';
import { send } from '../../support/client.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { startNode } from '../../support/servers/process.js';
import { poolFor } from '../../support/stores.js';
import { afterTest, describeWith } from '../../support/tools.js';

describeWith(['postgres'], 'on PostgreSQL', () => {
  it("takes the sample's payment once", async () => {
    const { url } = await startPostgres();
    const pool = poolFor(url);
    afterTest(() => pool.end());
    const { port } = await startNode('build/sample/main.js', { DATABASE_URL: url });
    const payment = { path: '/payments', body: { reference: 'invoice-1', amount: 1200 } };
    const first = await send(port, payment);
    expectReplay(first, await send(port, payment));
    expect((await pool.query('SELECT * FROM ledger')).rows).toEqual([first.json]);
  });
});
