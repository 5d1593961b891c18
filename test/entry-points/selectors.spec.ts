import { describe, expect, it } from '@jest/globals';
import { startMethod } from '../support/calls.js';
import { HANDLERS, numbered } from '../support/entry-points.js';
import { failureOf, gate } from '../support/tools.js';

describe.each(HANDLERS)('the selectors of $kind', ({ start }) => {
  it.each([
    ['synchronous', (value) => value],
    ['async', async (value) => value],
  ])('run in one block when they are %s', async (_name, give) => {
    const calls: string[] = [];
    const selector = (name: string) => () => {
      if (calls.push(name) === 1) queueMicrotask(() => calls.push('other work'));
      return give(name);
    };
    const [tenant, scope, fingerprint] = ['tenant', 'scope', 'fingerprint'].map(selector);
    const app = await start(numbered, { options: { tenant, scope, fingerprint } });
    await app.call();
    expect(calls).toEqual(['tenant', 'scope', 'fingerprint', 'other work']);
  });

  it('are not called if there is no key', async () => {
    let calls = 0;
    const count = () => ++calls;
    const options = { tenant: count, scope: count, fingerprint: count };
    const app = await start(numbered, {
      options: { ...options, key: () => null, header: false, required: false },
    });
    await app.call();
    expect({ calls, runs: app.runs }).toEqual({ calls: 0, runs: 1 });
  });
});

it("gives the tenant's error when all selectors fail, although it comes last", async () => {
  const lookup = gate();
  const app = await startMethod(numbered, {
    options: {
      tenant: () => lookup.pass().then(() => Promise.reject(new Error('no tenant'))),
      scope: () => Promise.reject(new Error('no scope')),
      fingerprint: () => {
        throw new Error('no fingerprint');
      },
    },
  });
  const failure = failureOf(app.call());
  setImmediate(lookup.open);
  expect({ message: (await failure).message, runs: app.runs }).toEqual({
    message: expect.stringContaining('no tenant'),
    runs: 0,
  });
});

it("reads a method's arguments before its caller changes them, while the tenant is looked up", async () => {
  const app = await startMethod(numbered, {
    options: { tenant: async () => 'acme', scope: 'user', fingerprint: true },
  });
  const order = { id: 'key-1', user: 'ann', total: 1 };
  const first = app.call(order);
  Object.assign(order, { user: 'bob', total: 2 });
  await first;
  expect(await app.call({ id: 'key-1', user: 'ann', total: 1 })).toEqual({ run: 1 });
});
