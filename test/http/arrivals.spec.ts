import { AsyncLocalStorage } from 'node:async_hooks';
import { expect, it } from '@jest/globals';
import { startRoute } from '../support/apps.js';
import { eachServer } from '../support/stacks.js';
import { gate } from '../support/tools.js';

eachServer(({ route }) => {
  const USERS = ['ann', 'bob', 'cat'];

  /** Lets the users' requests go on in one turn of the event loop, each in a callback of its own. */
  function together(enter) {
    const waiting: (() => void)[] = [];
    return (request, _response, next) => {
      waiting.push(() => enter(request.headers['x-user'], next));
      if (waiting.length === USERS.length) for (const go of waiting.splice(0)) setImmediate(go);
    };
  }

  async function sendAll(app) {
    const sent = USERS.map((user) => app.send({ headers: { 'x-user': user } }));
    return (await Promise.all(sent)).map(({ json }) => json);
  }

  it('runs each of the requests that arrive together in its own AsyncLocalStorage', async () => {
    const storage = new AsyncLocalStorage();
    const app = await route(() => ({ user: storage.getStore() }), {
      middleware: [together((user, next) => storage.run(user, next))],
      options: { scope: () => storage.getStore() },
    });
    expect(await sendAll(app)).toEqual(USERS.map((user) => ({ user })));
  });

  const current = { id: '' };
  it.each([
    ['request.user', undefined],
    ['a scope path', 'user.id'],
    ['a scope function', () => current.id],
  ])("reads %s before the next request's guard can change it", async (_name, scope) => {
    const app = await route(({ req }) => ({ user: req.headers['x-user'] }), {
      middleware: [together((_user, next) => next())],
      guard: (request) => (
        (current.id = request.headers['x-user']),
        (request.user = current),
        true
      ),
      options: { scope },
    });
    const own = USERS.map((user) => ({ user }));
    expect({ first: await sendAll(app), again: await sendAll(app), runs: app.runs }).toEqual({
      first: own,
      again: own,
      runs: 3,
    });
  });

  it("hashes what a fingerprint selector picks before the next request's guard can change it", async () => {
    const app = await route(({ req }) => ({ user: req.headers['x-user'] }), {
      middleware: [together((_user, next) => next())],
      guard: (request) => ((current.id = request.headers['x-user']), true),
      options: { scope: false, fingerprint: () => current },
    });
    const answers = await sendAll(app);
    const reused = answers.filter(({ code }) => code === 'IDEMPOTENCY_KEY_REUSED').length;
    expect({ reused, runs: app.runs }).toEqual({ reused: 2, runs: 1 });
  });
});

it('runs no handler for a request that times out before its turn, while a hook holds the 503 back', async () => {
  const hook = gate();
  const app = await startRoute('Fastify', () => 'ran', {
    guard: ({ res }) => (setImmediate(() => res.status(503).send('too slow')), true),
    onFastify: (fastify) => fastify.addHook('onSend', () => hook.pass()),
  });
  const answer = app.send();
  await app.seen('release');
  hook.open();
  const { status, text } = await answer;
  expect({ status, text, runs: app.runs }).toEqual({ status: 503, text: 'too slow', runs: 0 });
});

it.each(['Express', 'Fastify'] as const)(
  'lets a timeout on %s send its answer a moment after its status',
  async (adapter) => {
    const rendering = gate();
    const timeOut = (res) => (
      res.status(503),
      rendering.pass().then(() => void res.send('too slow'))
    );
    const app = await startRoute(adapter, () => 'ran', {
      guard: ({ res }) => (setImmediate(() => void timeOut(res)), true),
    });
    const answer = app.send();
    await app.seen('release');
    rendering.open();
    const { status, text } = await answer;
    expect({ status, text, runs: app.runs }).toEqual({ status: 503, text: 'too slow', runs: 0 });
  },
);
