import { randomUUID } from 'node:crypto';
import { describe, expect, it } from '@jest/globals';
import { HttpException } from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency';
import { ADAPTERS, expectRefusal, startRoute } from '../../support/apps.js';
import type { Answer } from '../../support/client.js';
import { startPlainRoute } from '../../support/plain.js';
import { gate } from '../../support/tools.js';

const PAIRS = ADAPTERS.flatMap((adapter) =>
  (['Express 4', 'Express 5', 'Fastify'] as const).map((plain) => ({ adapter, plain })),
);
const order = {
  path: '/things/1?b=2&a=1',
  body: { item: 'żółć', quantity: 2 },
  headers: { 'x-user': 'a' },
};
const guard = (request) => ((request.user = { id: request.headers['x-user'] }), true);

/** Leaves out what each server adds to every response, such as `X-Powered-By`. */
function expectReplayed(first: Answer, second: Answer) {
  const essence = ({ status, headers, text, replayed }: Answer) => ({
    status,
    type: headers['content-type'],
    location: headers.location,
    text,
    replayed,
  });
  expect(first.replayed).toBe(false);
  expect(essence(second)).toEqual({ ...essence(first), replayed: true });
}

describe('on one store', () => {
  describe.each(PAIRS)('Nest on $adapter and plain $plain', ({ adapter, plain }) => {
    async function startBoth(handle) {
      const spec = { guard, module: { store: new MemoryStore() } };
      return {
        Nest: await startRoute(adapter, handle, spec),
        'the plain app': await startPlainRoute(plain, handle, spec),
      };
    }

    describe.each([
      { from: 'Nest', to: 'the plain app' },
      { from: 'the plain app', to: 'Nest' },
    ])('when $from is asked first, $to', ({ from, to }) => {
      async function start(handle) {
        const apps = await startBoth(handle);
        return { first: apps[from], second: apps[to] };
      }

      it('replays its response, to the same caller and request only', async () => {
        const { first, second } = await start(({ res }) => {
          res.status(201).header('location', `/${randomUUID()}`);
          return { id: randomUUID() };
        });
        expectReplayed(await first.send(order), await second.send(order));
        expectRefusal(await second.send({ ...order, body: { quantity: 3 } }), 422, 'KEY_REUSED');
        expect({ first: first.runs, second: second.runs }).toEqual({ first: 1, second: 0 });
        const { status, replayed } = await second.send({ ...order, headers: { 'x-user': 'b' } });
        expect({ status, replayed, runs: second.runs }).toEqual({
          status: 201,
          replayed: false,
          runs: 1,
        });
      });

      it('refuses a duplicate while it works, and replays the 402 that it throws', async () => {
        const work = gate();
        const { first, second } = await start(() =>
          work.pass().then(() => Promise.reject(new HttpException(randomUUID(), 402))),
        );
        const pending = first.send(order);
        await work.reached;
        expectRefusal(await second.send(order), 409, 'KEY_IN_USE');
        work.open();
        expectReplayed(await pending, await second.send(order));
        expect({ status: (await pending).status, first: first.runs, second: second.runs }).toEqual({
          status: 402,
          first: 1,
          second: 0,
        });
      });
    });
  });
});
