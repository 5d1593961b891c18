import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, it } from '@jest/globals';

it("answers while an app's tests have fake timers on, from before it loads", async () => {
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['build/test/processes/programs/fake-timers.js'],
    {
      timeout: 20_000,
    },
  );
  expect(JSON.parse(stdout)).toEqual({ statuses: [201, 201], runs: 1, afterTick: 'ran' });
});
