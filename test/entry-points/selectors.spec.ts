import { describe, expect, it } from '@jest/globals';
import { startMethod } from '../support/calls.js';
import { HANDLERS, numbered } from '../support/entry-points.js';
import { failureOf, gate } from '../support/tools.js';

describe.each(HANDLERS)('the selectors of $kind', ({ start }) => {
  it('run in one block', async () => {
    const calls: string[] = [];
    const selector = (name: string) => () => {
      if (calls.push(name) === 1) queueMicrotask(() => calls.push('other work'));
      return name;
    };
    const [tenant, scope, fingerprint] = ['tenant', 'scope', 'fingerprint'].map(selector);
    const app = await start(numbered, { options: { tenant, scope, fingerprint } });
    await app.call();
    expect(calls).toEqual(['tenant', 'scope', 'fingerprint', 'other work']);
  });

  it('each wait for an async one before them, which may look up what they read', async () => {
    const users = ['ann', 'bob'];
    let session: { user?: string } = {};
    const tenant = async () => {
      session = {};
      session = { user: await Promise.resolve(users.shift()) };
      return 'acme';
    };
    const app = await start(numbered, { options: { tenant, scope: () => session.user } });
    await app.call();
    await app.call();
    expect(app.runs).toBe(2);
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
