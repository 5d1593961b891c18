// An answer that says "try again" is not recorded, or the retry would get it for a day.
import { expect, it } from '@jest/globals';
import { HttpException } from '@nestjs/common';
import { expectReplay, startRoute } from '../support/apps.js';
import { VALUE_CALLS } from '../support/entry-points.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { gate } from '../support/tools.js';

/** What a service that uses this library answers while its first call is still running. */
async function stillRunning() {
  const work = gate();
  const other = await startRoute('Express', work.pass);
  void other.send().catch(() => undefined);
  await work.reached;
  return (await other.send()).json;
}

async function expectRetryRuns(app, status: number) {
  const [first, second] = [await app.send(), await app.send()];
  expect({ first: first.status, second: second.text }).toEqual({ first: status, second: 'done' });
}

const once = (fail) => (given) => (given.run === 1 ? fail(given) : 'done');

eachServer(({ route }) => {
  it.each([412, 428])('a %i', async (status) =>
    expectRetryRuns(await route(once(({ res }) => (res.status(status), 'stale'))), status),
  );

  it('a failure with Retry-After', async () => {
    const fail = ({ res }) => (res.status(403).header('Retry-After', '5'), 'later');
    await expectRetryRuns(await route(once(fail)), 403);
  });

  it('but a success with Retry-After is recorded', async () => {
    const app = await route(({ res }) => (res.status(202).header('Retry-After', '5'), 'queued'));
    expectReplay(await app.send(), await app.send());
  });

  it("another service's refusal that the handler sends on", async () => {
    const problem = await stillRunning();
    await expectRetryRuns(await route(once(({ res }) => (res.status(409), problem))), 409);
  });

  it("but the app's own 409 is recorded", async () => {
    const app = await route(({ res }) => (res.status(409), { code: 'SOLD_OUT', retryable: true }));
    expectReplay(await app.send(), await app.send());
  });
});

eachStack(({ route }) => {
  it.each([
    ['its body', (problem) => problem],
    ['its body in a field', (problem) => ({ upstream: problem })],
    ['its text alone', (problem) => `Billing: ${problem.detail}`],
  ])("another service's refusal that the handler throws with %s", async (_name, wrap) => {
    const error = new HttpException(wrap(await stillRunning()), 409);
    await expectRetryRuns(await route(once(() => Promise.reject(error))), 409);
  });

  it("another service's refusal that the handler returns as a success", async () => {
    const problem = await stillRunning();
    await expectRetryRuns(await route(once(() => problem)), 200);
  });
});

it.each(VALUE_CALLS)("another service's refusal that $kind returns", async ({ start }) => {
  const problem = await stillRunning();
  const app = await start(once(() => problem));
  expect([await app.call(), await app.call()]).toEqual([problem, 'done']);
});

it('or that a step returns', async () => {
  const answers = [await stillRunning(), 'done'];
  const app = await startRoute('Express', ({ attempt }) =>
    attempt.step('bill', () => answers.shift()),
  );
  await expectRetryRuns(app, 200);
});
