import { expect, it } from '@jest/globals';
import { CREATE_TABLE, sqlStore } from '../../docs/snippets/compare-and-set.js';
import { brokenCases } from '../support/store-contract.js';
import { startPostgres } from '../support/servers/postgres.js';
import { poolFor } from '../support/stores.js';
import { afterTest, describeWith, warningsOf } from '../support/tools.js';

describeWith(['postgres'], "the docs' SQL example", () => {
  it('keeps the contract, and gives no warning', async () => {
    const pool = poolFor((await startPostgres()).url);
    afterTest(() => pool.end());
    await pool.query(CREATE_TABLE);
    expect({
      warnings: await warningsOf(sqlStore(pool)),
      broken: await brokenCases(sqlStore(pool), sqlStore(pool), 1000),
    }).toEqual({ warnings: [], broken: [] });
  });
});
