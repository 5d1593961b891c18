import { LOOPBACK } from '../../support/servers/process.js';
import { ask, startRedis } from '../../support/servers/redis.js';
import { DURABLE } from '../redis.campaign.js';
import { Link } from './link.js';
import type { Stage } from './stage.js';

/** So that loading the file does not take longer with each restart. */
const REWRITE_OFTEN = [
  '--auto-aof-rewrite-percentage',
  '25',
  '--auto-aof-rewrite-min-size',
  '16mb',
];

export async function redisStage(): Promise<Stage> {
  const server = await startRedis([...DURABLE, ...REWRITE_OFTEN]);
  const link = await Link.open(server.port);
  const storeUrls = link.proxies.map(({ port }) => `redis://${LOOPBACK}:${port}`);

  return {
    server,
    link,
    settings: { store: 'redis', storeUrls },
    bandwidth: 100_000,
    clients: 48,
    pace: 40,
    strictShare: 0.3,
    async freeze(during) {
      server.signal('SIGSTOP');
      await during().finally(() => server.signal('SIGCONT'));
    },
    setFull: (isFull) => ask(server.port, 'config', 'set', 'maxmemory', isFull ? 1 : 0),
    close: () => link.close(),
  };
}
