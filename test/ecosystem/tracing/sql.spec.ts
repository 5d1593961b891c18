import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { beforeAll, expect, it } from '@jest/globals';
import { MARIADB, startMysql } from '../../support/servers/mysql.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { describeWith } from '../../support/tools.js';

async function traced(url: string, settings = {}) {
  const args = ['build/test/ecosystem/tracing/sql-spans.js', url, JSON.stringify(settings)];
  const { stdout } = await promisify(execFile)(process.execPath, args, { timeout: 25_000 });
  return JSON.parse(stdout);
}

describeWith([MARIADB], 'on MariaDB', () => {
  it("keeps results out of the standard instrumentation's spans", async () => {
    expect(await traced((await startMysql(MARIADB)).url)).toEqual({
      leaked: [],
      isAppTraced: true,
    });
  });
});

describeWith(['postgres'], 'on PostgreSQL', () => {
  let url: string;
  beforeAll(async () => void ({ url } = await startPostgres()));

  it("keeps results out of the standard instrumentation's spans", async () => {
    expect(await traced(url)).toEqual({ leaked: [], isAppTraced: true });
  });

  it('has results in spans under enhancedDatabaseReporting, as the manual warns', async () => {
    expect((await traced(url, { enhancedDatabaseReporting: true })).leaked).toContain('alone');
  });
});
