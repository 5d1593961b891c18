// npm run bench -- [http] [sizes] [service] [databases] [scale] [profile] [--rounds N] [--seconds N] [--warm-up N]
//   [--adapter NAME] [--store NAME] [--database NAME]
import { cpus } from 'node:os';
import { parseArgs } from 'node:util';
import { startPostgres } from '../test/support/servers/postgres.js';
import { stopPrograms } from '../test/support/servers/process.js';
import { startRedis } from '../test/support/servers/redis.js';
import { DATABASES } from './databases.js';
import { compareHttp, compareSizes, type Setting } from './http.js';
import { profileHttp } from './profile.js';
import { measureScale } from './scale.js';
import { measureService } from './service.js';
import { compareDatabases } from './sql.js';
import { closeClients } from './subject.js';

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: 'string', default: '15' },
    seconds: { type: 'string', default: '1' },
    'warm-up': { type: 'string', default: '15' },
    adapter: { type: 'string', multiple: true, default: ['Express', 'Fastify'] },
    database: { type: 'string', multiple: true, default: Object.keys(DATABASES) },
    store: { type: 'string', multiple: true, default: ['memory', 'redis', 'postgres'] },
  },
});

const redis = await startRedis();
const stores: Setting['stores'] = {};
for (const store of values.store) {
  stores[store] =
    store === 'postgres' ? (await startPostgres([])).url : `redis://127.0.0.1:${redis.port}`;
}
const setting = {
  rounds: Number(values.rounds),
  seconds: Number(values.seconds),
  warmUp: Number(values['warm-up']),
  adapters: values.adapter,
  stores,
};

const PARTS: Record<string, () => Promise<void>> = {
  http: () => compareHttp(setting),
  sizes: () => compareSizes(setting, redis),
  scale: measureScale,
  profile: () => profileHttp(setting),
  databases: () => compareDatabases(values.database, setting.rounds),
  service: () => measureService(setting),
};

console.log(`Node ${process.version} on ${cpus().length} × ${cpus()[0]?.model}`);
for (const name of positionals.length > 0 ? positionals : Object.keys(PARTS)) {
  const part = PARTS[name];
  if (!part) throw new Error(`Write a part: ${Object.keys(PARTS).join(', ')}.`);
  await part();
}
await closeClients();
await stopPrograms();
