// README.md in this folder describes the parts and the options.
import { cpus } from 'node:os';
import { parseArgs } from 'node:util';
import { stopPrograms } from '../test/support/servers/process.js';
import { DATABASES } from './databases.js';
import { comparePeer, comparePlain, compareSizes, compareUnprotected } from './http.js';
import { measureListing } from './listing.js';
import { profileHttp } from './profile.js';
import { measureScale } from './scale.js';
import { measureService } from './service.js';
import { compareDatabases } from './sql.js';
import { closeClients } from './subject.js';
import { compareTransactions } from './transactions.js';

/** For the parts that call the service. */
const CALL_ROUNDS = 5;
const TRANSACTION_ROUNDS = 9;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    launches: { type: 'string', default: '6' },
    rounds: { type: 'string', default: '40' },
    'warm-up': { type: 'string', default: '30' },
    connections: { type: 'string', default: '32' },
    wrk: { type: 'boolean', default: false },
    adapter: { type: 'string', multiple: true, default: ['Express', 'Fastify'] },
    store: { type: 'string', multiple: true, default: ['memory', 'redis'] },
    latency: { type: 'string', multiple: true, default: ['0', '5'] },
    database: { type: 'string', multiple: true, default: Object.keys(DATABASES) },
  },
});

const setting = {
  launches: Number(values.launches),
  rounds: Number(values.rounds),
  warmUp: Number(values['warm-up']),
  connections: Number(values.connections),
  wrk: values.wrk,
  adapters: values.adapter,
  stores: values.store,
};

const PARTS: Record<string, () => Promise<void>> = {
  peer: () => comparePeer(setting),
  unprotected: () => compareUnprotected(setting),
  plain: () => comparePlain(setting),
  service: () => measureService(setting.stores, CALL_ROUNDS),
  databases: () => compareDatabases(values.database, CALL_ROUNDS),
  transactions: () =>
    compareTransactions(values.database, values.latency.map(Number), TRANSACTION_ROUNDS),
  sizes: () => compareSizes(setting),
  scale: measureScale,
  listing: () => measureListing(setting.stores, values.database),
  profile: () => profileHttp(setting),
};

console.log(`Node ${process.version} on ${cpus().length} × ${cpus()[0]?.model}`);
for (const name of positionals.length > 0 ? positionals : Object.keys(PARTS)) {
  const part = PARTS[name];
  if (!part) throw new Error(`Write a part: ${Object.keys(PARTS).join(', ')}.`);
  await part();
}
await closeClients();
await stopPrograms();
