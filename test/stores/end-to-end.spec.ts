import { randomUUID } from 'node:crypto';
import { beforeAll } from '@jest/globals';
import { Redis } from 'ioredis';
import { DATABASES } from '../support/databases/index.js';
import { useServer } from '../support/databases/suites.js';
import { at, storeOn } from '../support/redis-app.js';
import { startRedis } from '../support/servers/redis.js';
import { describeWith } from '../support/tools.js';
import { endToEndCases } from './end-to-end.js';

describeWith(['redis-server'], 'on Redis', () => {
  let server;
  beforeAll(async () => void (server = await startRedis()));
  endToEndCases(async () => storeOn(new Redis(at(server)), { prefix: `${randomUUID()}:` }));
});

for (const database of DATABASES) {
  describeWith(database.programs, `on ${database.name}`, () => {
    const server = useServer(database.start);
    endToEndCases(() => server().newStore());
  });
}
