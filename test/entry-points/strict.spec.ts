import { expect, it } from '@jest/globals';
import { CALLS, MUTATIONS } from '../support/calls.js';
import { ENTRY_POINTS, numbered, ROUTES } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { failureOf, logged } from '../support/tools.js';

/** What the caller and the log say of a call that fails. */
const reasonOf = async (call) => `${(await failureOf(call)).message} ${logged('warn').join()}`;

it.each(ENTRY_POINTS)(
  'refuses a call with no tenant, and no other, on $kind',
  async ({ start }) => {
    let tenant: string | undefined = undefined;
    const app = await start(numbered, {
      module: { strict: true, tenant: () => tenant },
      options: { scope: false },
    });
    expect(await reasonOf(app.call())).toContain('has no tenant');
    tenant = 'a';
    expect([await app.call(), await app.call()]).toEqual([{ run: 1 }, { run: 1 }]);
  },
);

it.each([...ROUTES, ...MUTATIONS])(
  'gives a caller with no scope a 400 on $kind',
  async ({ start }) => {
    const app = await start(numbered, { module: { strict: true } });
    expect({ status: (await failureOf(app.call())).status, runs: app.runs }).toEqual({
      status: 400,
      runs: 0,
    });
    expect(logged('warn')).toEqual([expect.stringContaining('has no scope')]);
  },
);

it.each(CALLS.slice(0, 2))(
  "refuses where the module's scope yields nothing on $kind",
  async ({ start }) => {
    const app = await start(numbered, { module: { strict: true, scope: 'user.id' } });
    expect(await reasonOf(app.call())).toContain('has no scope');
  },
);

it('refuses a service call whose tenant is undefined', async () => {
  const options = { process: 'pay', tenant: undefined };
  const call = startIdempotency({ strict: true }).execute('key', () => 1, options);
  await expect(call).rejects.toThrow('has no tenant');
});
