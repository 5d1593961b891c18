import { AsyncLocalStorage } from 'node:async_hooks';
import { expect, it, jest } from '@jest/globals';
import { startRoute } from '../support/apps.js';
import { eachServerInMemory } from '../support/stacks.js';
import { afterTest, gate } from '../support/tools.js';

eachServerInMemory(({ route }) => {
  it('keeps callers apart whose requests arrive in one turn of the event loop', async () => {
    const users = ['ann', 'bob', 'cat'];
    const storage = new AsyncLocalStorage();
    const waiting: (() => void)[] = [];
    const signInTogether = (request, _response, next) => {
      waiting.push(() => storage.run(request.headers['x-user'], next));
      if (waiting.length === users.length) for (const go of waiting.splice(0)) go();
    };
    const app = await route(({ run }) => ({ user: storage.getStore(), run }), {
      middleware: [signInTogether],
      options: { scope: () => storage.getStore() },
    });
    const sendAll = async () => {
      const sent = users.map((user) => app.send({ headers: { 'x-user': user } }));
      return (await Promise.all(sent)).map(({ json }) => json);
    };
    const first = await sendAll();
    expect(first.map(({ user }) => user)).toEqual(users);
    expect({ again: await sendAll(), runs: app.runs }).toEqual({ again: first, runs: 3 });
  });

  it("answers while an app's tests have fake timers on", async () => {
    const app = await route(() => ({ id: 1 }));
    jest.useFakeTimers({ doNotFake: ['nextTick'] });
    afterTest(() => jest.useRealTimers());
    const replayed = [(await app.send()).replayed, (await app.send()).replayed];
    expect({ replayed, runs: app.runs }).toEqual({ replayed: [false, true], runs: 1 });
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
  await answer;
  expect(app.runs).toBe(0);
});
