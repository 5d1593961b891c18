import { describe, expect, it } from '@jest/globals';
import { IdempotencyService, MemoryStore } from 'nestjs-idempotency';
import { expectReplay, startContext } from '../../support/apps.js';
import { PLAIN_SERVERS, startIdempotency, startPlainRoute } from '../../support/plain.js';
import { gate } from '../../support/tools.js';

it('has every member of the service, and runs an operation once', async () => {
  const idempotency = startIdempotency();
  const members = Object.getOwnPropertyNames(IdempotencyService.prototype);
  const expected = [...members, 'config', 'events$', 'handlers', 'run', 'inspect', 'forget'];
  expect(expected.filter((name) => !(name in idempotency))).toEqual([]);

  let runs = 0;
  const fulfil = () => idempotency.execute('order-1', () => ++runs, { process: 'default' });
  expect({ results: [await fulfil(), await fulfil()], runs }).toEqual({ results: [1, 1], runs: 1 });
});

describe.each<{ fault: string; options: object; named: RegExp }>([
  { fault: 'a misspelt option', options: { tll: '1h' }, named: /tll/ },
  { fault: 'a duration that is not one', options: { ttl: 'soon' }, named: /ttl/ },
  { fault: 'an unknown choice', options: { onConflict: 'queue' }, named: /onConflict/ },
])('$fault', ({ options, named }) => {
  it('is refused by createIdempotency at once', () => {
    expect(() => startIdempotency(options)).toThrow(named);
  });

  it.each(['middleware', 'fastify'] as const)(
    'is refused by %s() at once, in Nest too',
    async (method) => {
      const { service } = await startContext();
      expect(() => startIdempotency()[method](options)).toThrow(named);
      expect(() => service[method](options)).toThrow(named);
    },
  );
});

describe.each(PLAIN_SERVERS)('on %s', (server) => {
  it('the handler finds its attempt on the request, with a key or without', async () => {
    const app = await startPlainRoute(server, async ({ attempt }) => ({
      key: attempt.key ?? null,
      takeover: attempt.takeover,
      step: await attempt.step('charge', () => 'charged'),
    }));
    const rest = { takeover: false, step: 'charged' };
    expect({
      keyed: (await app.send()).json,
      bare: (await app.send({ key: null })).json,
      read: (await app.send({ method: 'GET' })).json,
    }).toEqual({
      keyed: { key: 'key-1', ...rest },
      bare: { key: null, ...rest },
      read: { key: null, ...rest },
    });
  });

  it('a retry resumes after the steps that have finished', async () => {
    let charges = 0;
    const app = await startPlainRoute(server, async ({ attempt, run }) => {
      const charge = await attempt.step('charge', () => ++charges);
      if (run === 1) throw new Error('bug');
      return { charge };
    });
    expect((await app.send()).status).toBe(500);
    const { json } = await app.send();
    expect({ json, charges, runs: app.runs }).toEqual({ json: { charge: 1 }, charges: 1, runs: 2 });
  });

  it('enabled: false runs every request', async () => {
    const app = await startPlainRoute(server, ({ run }) => ({ run }), {
      module: { enabled: false },
    });
    for (const run of [1, 2]) expect((await app.send()).json).toEqual({ run });
  });

  it('close() waits until a running request has been recorded', async () => {
    const [work, module] = [gate(), { store: new MemoryStore() }];
    const app = await startPlainRoute(server, () => work.pass().then(() => 'done'), { module });
    const first = app.send();
    await work.reached;
    let isClosed = false;
    const closing = app.service.close().then(() => (isClosed = true));
    // A round trip gives a close() that does not wait the time to resolve.
    const heir = await startPlainRoute(server, () => 'again', { module });
    const { status } = await heir.send();
    expect({ status, isClosed }).toEqual({ status: 409, isClosed: false });
    work.open();
    await closing;
    const retry = await heir.send();
    expectReplay(await first, retry);
    expect(heir.runs).toBe(0);
  });
});
