import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { beforeAll, expect, it } from '@jest/globals';
import { startRedis, startReplicaOf } from '../../support/servers/redis.js';
import { describeWith } from '../../support/tools.js';

describeWith(['redis-server'], "RedisStore under OpenTelemetry's instrumentations", () => {
  let port: number;
  beforeAll(async () => {
    ({ port } = await startRedis());
    await startReplicaOf(port);
  });

  async function spansWith(...flags: string[]) {
    const args = ['build/test/ecosystem/tracing/redis-spans.js', `${port}`, ...flags];
    const { stdout } = await promisify(execFile)(process.execPath, args, { timeout: 25_000 });
    return JSON.parse(stdout);
  }

  const everyStore = (words: string[]) =>
    Object.fromEntries(
      ['ioredis', 'pipelining', 'ioredisWaiting', 'nodeRedis', 'nodeRedisWaiting'].map((name) => [
        name,
        { words, isIntact: true },
      ]),
    );

  it('shows spans its keys, but no result, token or fingerprint, where a plain script shows its arguments', async () => {
    expect(await spansWith()).toEqual({
      controls: { ioredis: ['SMALL', 'LARGE'], nodeRedis: ['SMALL', 'LARGE'] },
      stores: everyStore(['ORDER']),
    });
  });

  it("shows no key either with the manual's dbStatementSerializer", async () => {
    expect((await spansWith('commands-only')).stores).toEqual(everyStore([]));
  });
});
