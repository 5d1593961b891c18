import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { StreamableFile } from '@nestjs/common';
import { Redis } from 'ioredis';
import type * as RedisEntry from 'nestjs-idempotency/redis';
import { chance } from '../../support/random.js';
import { importFirstRelease } from './first-release.js';
import type { Journal } from './journal.js';
import { isLarge, type Release } from './settings.js';
import type { Work } from './work.js';

const CHUNK = 64 * 1024;

/** The effect is a line in the journal. */
export async function redisWork(release: Release, url: string, note: Journal): Promise<Work> {
  const { RedisStore } = await (release === 'first'
    ? importFirstRelease<typeof RedisEntry>('lib/stores/redis/index')
    : import('nestjs-idempotency/redis'));
  const client = new Redis(url, { retryStrategy: () => 50 }).on('error', () => undefined);

  return {
    store: new RedisStore(client),
    options: {},
    async perform(result) {
      const { operation, attempt } = result;
      note({ type: 'effect', operation, attempt });
      // A few linger, so that faults land between the effect and its record.
      await sleep(chance(operation, 'lingers') < 0.02 ? 500 : chance(operation, 'after') * 10);
      if (!isLarge(operation)) return result;
      return new StreamableFile(Readable.from(chunksOf(Buffer.from(JSON.stringify(result)))));
    },
  };
}

function* chunksOf(bytes: Buffer): Generator<Buffer> {
  for (let start = 0; start < bytes.length; start += CHUNK) {
    yield bytes.subarray(start, start + CHUNK);
  }
}
