// crashTest in a real run of each test runner besides Jest. They run the build.
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { beforeAll, expect, it } from '@jest/globals';
import { startPostgres } from '../../support/servers/postgres.js';
import { describeWith, failureOf } from '../../support/tools.js';

const RUNNERS = {
  'node:test': ['--test', '--test-reporter=tap', 'build/test/processes/programs/crash-test.js'],
  Vitest: [
    'test/ecosystem/node_modules/vitest/vitest.mjs',
    'run',
    '--reporter=tap-flat',
    '--config=test/ecosystem/follow-ups/vitest.config.js',
  ],
};

describeWith(['postgres'], 'crashTest', () => {
  let url: string;
  beforeAll(async () => void ({ url } = await startPostgres()));

  it.each(Object.entries(RUNNERS))(
    'passes a sound checkout and fails one with no undo, under %s, which then exits',
    async (_runner, args) => {
      const env = { ...process.env, DATABASE_URL: url };
      const { code, stdout, stderr } = await failureOf(
        promisify(execFile)(process.execPath, args, { env, timeout: 80_000 }),
      );
      expect({ code, results: stdout.match(/^(not )?ok .*/gm) ?? stderr }).toEqual({
        code: 1,
        results: [
          expect.stringMatching(/^ok .*a sound checkout/),
          expect.stringMatching(/^not ok .*a checkout with no undo/),
        ],
      });
      expect(stdout).toMatch(
        /dies after the effect of the step \W+charge\W+ and the client never returns/,
      );
    },
    90_000,
  );
});
