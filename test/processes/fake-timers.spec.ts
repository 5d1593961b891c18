import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, it } from '@jest/globals';
import { startRedis, startReplicaOf } from '../support/servers/redis.js';
import { describeWith } from '../support/tools.js';

async function outputOf(program: string, ...args: string[]) {
  const path = `build/test/processes/programs/${program}.js`;
  return (await promisify(execFile)(process.execPath, [path, ...args], { timeout: 20_000 })).stdout;
}

it("answers while an app's tests have fake timers on, from before it loads", async () => {
  expect(JSON.parse(await outputOf('fake-timers'))).toEqual({
    statuses: [201, 201],
    runs: 1,
    afterTick: 'ran',
  });
});

describeWith(['redis-server'], 'while fake timers stand still', () => {
  it('each store runs a call, replays it, settles a race and lists its keys', async () => {
    const { port } = await startRedis();
    await startReplicaOf(port);
    const lines = (await outputOf('fake-timers-stores', `${port}`)).trim().split('\n');
    expect(lines).toEqual(
      ['redis', 'replicated', 'compareAndSet', 'keyValue', 'memory'].map(
        (store) => `${store} 1 1 acquired running`,
      ),
    );
  });
});
