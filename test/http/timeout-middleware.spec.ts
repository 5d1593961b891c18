import { describe, expect, it } from '@jest/globals';
import { ADAPTERS, expectRefusal, startRoute } from '../support/apps.js';
import { PLAIN_SERVERS, startPlainRoute } from '../support/plain.js';
import { until } from '../support/servers/process.js';
import { eachServer } from '../support/stacks.js';
import { gate } from '../support/tools.js';

describe.each(ADAPTERS)('a @Res() handler that answers from a callback, on %s', (adapter) => {
  /** The first request is answered with `status` once its handler has returned. */
  async function start(status, answer, options = {}) {
    const work = gate();
    let timeOut;
    const middleware = (_request, response, next) => {
      timeOut ??= () => void response.status(status).send('too slow');
      next();
    };
    const app = await startRoute(
      adapter,
      (given) => void work.pass().then(() => void answer(given)),
      {
        ownsResponse: true,
        options,
        setUp: (nest) =>
          adapter === 'Express'
            ? nest.use(middleware)
            : nest.getHttpAdapter().getInstance().addHook('onRequest', middleware),
      },
    );
    const first = app.send();
    await work.reached;
    setImmediate(() => timeOut());
    expect((await first).status).toBe(status);
    return Object.assign(app, { work });
  }

  it.each([503, 504, 408])("keeps its key past middleware's %i", async (timeout) => {
    const app = await start(timeout, ({ res }) => res.status(201).send('real'));
    expect(await app.service.inspect('key-1', { from: 'header' })).toMatchObject({
      state: 'running',
    });
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    app.work.open();
    await app.seen('complete');
    const { status, text } = await app.send();
    expect({ status, text, runs: app.runs }).toEqual({ status: 201, text: 'real', runs: 1 });
  });

  it('frees its key when it then fails', async () => {
    const app = await start(503, ({ res, run }) => res.status(run === 1 ? 503 : 201).send());
    app.work.open();
    await app.seen('skip');
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 201, runs: 2 });
  });

  it('leaves its key abandoned if it never answers', async () => {
    const app = await start(503, () => undefined, { lease: 100, onAbandoned: 'reject' });
    await until('the lease to lapse', async () => (await app.send()).status !== 409);
    expectRefusal(await app.send(), 410, 'OUTCOME_UNKNOWN');
    expect(app.runs).toBe(1);
  });
});

eachServer(({ route }) => {
  it.each([
    ['a 500 from its callback', (res) => setImmediate(() => res.status(500).send())],
    ['a 503 before it returns', (res) => res.status(503).send()],
  ])('a handler that owns its response frees its key at once after %s', async (_name, fail) => {
    const app = await route(({ res, run }) => void (run === 1 ? fail(res) : res.send('second')), {
      ownsResponse: true,
    });
    await app.send();
    expect((await app.send()).text).toBe('second');
  });
});

describe.each(PLAIN_SERVERS)('a handler on plain %s', (name) => {
  it.each([503, 504, 408])('frees its key at once after a %i from its callback', async (status) => {
    const app = await startPlainRoute(
      name,
      ({ res, run }) => void setImmediate(() => res.status(run === 1 ? status : 201).send()),
      { ownsResponse: true },
    );
    const statuses = [(await app.send()).status, (await app.send()).status];
    expect({ statuses, runs: app.runs }).toEqual({ statuses: [status, 201], runs: 2 });
  });

  /** Answers the first request as connect-timeout does, while its handler works. */
  async function timeOut(answer, options = {}) {
    const work = gate();
    let fire;
    const middleware = (request, response, next) => {
      fire ??= () => {
        request.timedout = true;
        response.writeHead(503).end('too slow');
      };
      next();
    };
    const app = await startPlainRoute(
      name,
      (given) => void work.pass().then(() => void answer(given)),
      { ownsResponse: true, options, middleware: [middleware] },
    );
    const first = app.send();
    await work.reached;
    setImmediate(() => fire());
    expect((await first).status).toBe(503);
    expect(await app.service.inspect('key-1', { from: 'header' })).toMatchObject({
      state: 'running',
    });
    return Object.assign(app, { work });
  }

  it('keeps its key past a 503 for a request that is marked as timed out', async () => {
    const app = await timeOut(({ res }) => res.status(201).send('real'));
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    app.work.open();
    await app.seen('complete');
    const { status, text } = await app.send();
    expect({ status, text, runs: app.runs }).toEqual({ status: 201, text: 'real', runs: 1 });
  });

  it('frees its key when it fails after it has timed out', async () => {
    const app = await timeOut(({ res, run }) => res.status(run === 1 ? 503 : 201).send());
    app.work.open();
    await app.seen('skip');
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 201, runs: 2 });
  });

  it('leaves its key abandoned if it never answers after it has timed out', async () => {
    const app = await timeOut(() => undefined, { lease: 100, onAbandoned: 'reject' });
    await until('the lease to lapse', async () => (await app.send()).status !== 409);
    expectRefusal(await app.send(), 410, 'OUTCOME_UNKNOWN');
    expect(app.runs).toBe(1);
  });
});
