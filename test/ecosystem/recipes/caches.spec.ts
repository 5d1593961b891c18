import { randomBytes } from 'node:crypto';
import { beforeAll, describe, expect, it } from '@jest/globals';
import KeyvRedis from '@keyv/redis';
import Keyv from 'keyv';
import memjs from 'memjs';
import { keyValueStore, type IdempotencyStore } from 'nestjs-idempotency';
import { keyvStore } from '../../../docs/snippets/keyv.js';
import { memcachedStore } from '../../../docs/snippets/memcached.js';
import { expectRefusal, expectReplay, startContext, startRoute } from '../../support/apps.js';
import { startMemcached } from '../../support/servers/memcached.js';
import { LOOPBACK, until, type Server } from '../../support/servers/process.js';
import { startProxy } from '../../support/servers/proxy.js';
import { ask, startRedis } from '../../support/servers/redis.js';
import { keepsTheContract } from '../../support/store-contract.js';
import { afterTest, describeWith, down, failureOf, logged } from '../../support/tools.js';

const MAX_RESPONSE_SIZE = 1024 * 1024;

const redisAt = (port) => `redis://${LOOPBACK}:${port}`;

async function forThisTest(starting: Promise<Server>) {
  const server = await starting;
  afterTest(() => server.stop());
  return server;
}

function routeOn(store: IdempotencyStore, handle: (given) => unknown = () => 'paid', module = {}) {
  return startRoute('Express', handle, { module: { store, storeTimeout: '1s', ...module } });
}

function largest({ res }) {
  res.setHeader('x-receipt', randomBytes(6000).toString('hex'));
  return randomBytes(MAX_RESPONSE_SIZE / 2).toString('hex');
}

/** Retries, as a client does, until the store answers again. */
function afterOutage(app) {
  return until('the store to answer', async () => {
    const answer = await app.send();
    return answer.status !== 503 && answer.status !== 409 && answer;
  });
}

function survivesFaults(start: () => Promise<Server>, storeAt: (port) => IdempotencyStore) {
  it.each([
    ['in the clear', undefined],
    ['encrypted', { keys: [randomBytes(32)] }],
  ])('replays the largest result, with large headers, %s', async (_, encryption) => {
    const { port } = await forThisTest(start());
    const app = await routeOn(storeAt(port), largest, { encryption });
    const [first, retry] = [await app.send(), await app.send()];
    expect({ runs: app.runs, size: retry.bytes.length, errors: logged('error') }).toEqual({
      runs: 1,
      size: MAX_RESPONSE_SIZE,
      errors: [],
    });
    expectReplay(first, retry);
  });

  it('answers 503 while its server is down, at boot or later, and recovers', async () => {
    const server = await forThisTest(start());
    await server.stop();
    const app = await routeOn(storeAt(server.port));
    for (const runs of [0, 1]) {
      expectRefusal(await app.send(), 503, 'STORE_UNAVAILABLE');
      expect({ runs: app.runs }).toEqual({ runs });
      await server.start();
      expectReplay(await afterOutage(app), await app.send());
      await server.stop();
    }
  });

  it('answers 503 while its server is frozen, and replays afterwards', async () => {
    const server = await forThisTest(start());
    const app = await routeOn(storeAt(server.port));
    const first = await app.send();
    server.signal('SIGSTOP');
    expectRefusal(await app.send(), 503, 'STORE_UNAVAILABLE');
    server.signal('SIGCONT');
    expectReplay(first, await afterOutage(app));
    expect({ runs: app.runs }).toEqual({ runs: 1 });
  });

  // A large result arrives in many packets, so the fifth is in the middle of it.
  it.each([2, 5])('replays after its connection is cut at packet %d of a read', async (packet) => {
    const proxy = await startProxy((await forThisTest(start())).port);
    afterTest(() => proxy.close());
    const app = await routeOn(storeAt(proxy.port), largest);
    const first = await app.send();
    let packets = 0;
    proxy.dropsReply = () => ++packets === packet;
    const { status } = await app.send();
    expect({ status, runs: app.runs }).toEqual({ status: 503, runs: 1 });
    expectReplay(first, await afterOutage(app));
  });
}

describeWith(['redis-server'], 'the Keyv recipe', () => {
  survivesFaults(startRedis, (port) => keyvStore(redisAt(port)));

  const withQuietAdapter = (options) => (url) => {
    const redis = new KeyvRedis(url);
    afterTest(() => redis.disconnect(true));
    return keyValueStore(new Keyv(redis, options));
  };

  describe.each([
    ['as documented', keyvStore],
    ['with throwOnErrors on Keyv alone', withQuietAdapter({ throwOnErrors: true })],
  ])('%s', (_, storeAt) => {
    it.each([
      { command: 'get', key: 'key-1' },
      { command: 'set', key: 'new' },
    ])('runs nothing while only $command fails', async ({ command, key }) => {
      const { port } = await forThisTest(startRedis());
      const app = await routeOn(storeAt(redisAt(port)));
      const first = await app.send();
      await ask(port, 'acl', 'setuser', 'default', `-${command}`);
      const { status } = await app.send({ key });
      expect({ status, runs: app.runs }).toEqual({ status: 503, runs: 1 });
      await ask(port, 'acl', 'setuser', 'default', `+${command}`);
      expectReplay(first, await app.send());
    });
  });
});

it('stops the boot only for a Keyv that can hide a failure', async () => {
  const server = { get: down, set: down, delete: down, clear: down };
  const boot = (store, throwOnErrors) =>
    startContext({ module: { store: keyValueStore(new Keyv({ store, throwOnErrors })) } });
  await expect(boot(server, false)).rejects.toThrow('throwOnErrors: true');
  await boot(server, true);
  await boot(new Map(), false);
});

describeWith(['memcached'], 'the Memcached recipe', () => {
  survivesFaults(startMemcached, (port) => memcachedStore(`${LOOPBACK}:${port}`));

  function clientAt(port) {
    const client = memjs.Client.create(`${LOOPBACK}:${port}`, { logger: { log() {} } });
    afterTest(() => client.close());
    return client;
  }

  it('keeps the key when Memcached refuses the result, and so drops the old value', async () => {
    const client = clientAt((await forThisTest(startMemcached())).port);
    const unsplit = keyValueStore({
      get: async (key) => (await client.get(key)).value,
      set: (key, value) => client.set(key, value, {}),
      delete: (key) => client.delete(key),
    });
    const app = await routeOn(unsplit, largest);
    const first = await app.send();
    const retry = await app.send();
    expect({ first: first.status, retry: retry.status, runs: app.runs }).toEqual({
      first: 200,
      retry: 410,
      runs: 1,
    });
  });

  it('does not take a result that has lost a part for a miss', async () => {
    const { port } = await forThisTest(startMemcached());
    const store = memcachedStore(`${LOOPBACK}:${port}`);
    const app = await startContext({ module: { store } });
    let runs = 0;
    const pay = () =>
      app.service.execute('key', () => `${++runs}`.repeat(MAX_RESPONSE_SIZE - 10), {
        process: 'default',
      });
    await pay();
    const client = clientAt(port);
    const [, id] = String((await client.get(':default:key')).value).split(' ');
    await client.delete(`${id}:1`);
    const { code } = await failureOf(pay());
    expect({ code, runs }).toEqual({ code: 'IDEMPOTENCY_STORE_UNAVAILABLE', runs: 1 });
  });
});

it('stops a strict boot on a Keyv that hides its errors', async () => {
  const store = keyValueStore(
    new Keyv({ store: { get: down, set: down, delete: down, clear: down } }),
  );
  await expect(startContext({ module: { store, strict: true } })).rejects.toThrow(
    'throwOnErrors: true',
  );
});

const keyv = keyValueStore(new Keyv({ throwOnErrors: true }));
keepsTheContract('keyValueStore over Keyv', () => keyv);

describeWith(['memcached'], 'Memcached', () => {
  let port: number;
  beforeAll(async () => void ({ port } = await startMemcached()));
  keepsTheContract('keyValueStore with a lock', () => memcachedStore(`${LOOPBACK}:${port}`));
});

describeWith(['redis-server'], 'Keyv on Redis', () => {
  let store: IdempotencyStore;
  beforeAll(
    async () => void (store = keyvStore(`redis://${LOOPBACK}:${(await startRedis()).port}`)),
  );
  keepsTheContract('keyValueStore with no lock', () => store);
});
