// Timeouts and retries that strike while a key is being claimed, or while an earlier try still runs.
import { describe, expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import { IdempotencyInterceptor, MemoryStore } from 'nestjs-idempotency';
import { from, mergeMap, race, retry } from 'rxjs';
import { ADAPTERS, expectReplay, startRoute } from '../support/apps.js';
import { numbered } from '../support/entry-points.js';
import { startPlainRoute } from '../support/plain.js';
import { until } from '../support/servers/process.js';
import { down, gate, tampered } from '../support/tools.js';

/** An interceptor that gives up on its first try at `moment`, and tries again whenever `delay` resolves. */
function retryingAfter(
  moment: Promise<unknown>,
  delay: (error, count: number) => Promise<unknown>,
) {
  const timeouts = [from(moment).pipe(mergeMap(down))];
  const timeout = {
    intercept: (_context, next) => race(next.handle(), ...timeouts.splice(0)),
  };
  const again = { intercept: (_context, next) => next.handle().pipe(retry({ delay })) };
  return [UseInterceptors(again, timeout)];
}

/** A store whose first claim waits for `wait`. */
function slowAtFirst(wait: () => Promise<unknown>) {
  const [memory, waits] = [new MemoryStore(), [wait]];
  const claim = async (key, bid) => (await waits.pop()?.(), memory.claim(key, bid));
  return tampered(memory, { claim });
}

const isEnd = ({ type }) => ['release', 'skip', 'complete'].includes(type);

describe.each(ADAPTERS)('on %s', (adapter) => {
  it("keeps the key of a request that a wrapper of the library's interceptor tries again", async () => {
    const route = await startRoute(adapter, ({ run }) => (run === 1 ? down() : { run }));
    const interceptor = route.app.get(IdempotencyInterceptor);
    const intercept = interceptor.intercept.bind(interceptor);
    interceptor.intercept = (context, next) => intercept(context, next).pipe(retry(1));
    expectReplay(await route.send(), await route.send());
    expect(route.runs).toBe(2);
  });

  it('does not start the handler if timeout middleware has answered during the claim', async () => {
    const claim = gate();
    let hasTimedOut = false;
    const timeout = (_request, response, next) => {
      if (!hasTimedOut) void claim.reached.then(() => response.writeHead(503).end());
      hasTimedOut = true;
      next();
    };
    const app = await startRoute(adapter, numbered, {
      module: { store: slowAtFirst(claim.pass) },
      middleware: [timeout],
      decorators: [
        UseInterceptors({ intercept: (_context, next) => next.handle().pipe(retry(50)) }),
      ],
    });
    expect((await app.send()).status).toBe(503);
    claim.open();
    await until('the key to be settled', () => app.events.some(isEnd));
    expectReplay(await app.send(), await app.send());
    const claims = app.events.filter(({ type }) => type === 'miss').length;
    expect({ runs: app.runs, claims }).toEqual({ runs: 1, claims: 2 });
  });

  it("takes the status that the handler sets while a later try's refusal is pending", async () => {
    const [work, refused] = [gate(), gate()];
    const app = await startRoute(
      adapter,
      async ({ res, run }) => {
        if (run === 1) await work.pass().then(() => void res.status(502));
        return { run };
      },
      {
        passthrough: true,
        decorators: retryingAfter(work.reached, async (error, count) => {
          if (count === 1) return;
          await refused.pass();
          throw error;
        }),
      },
    );
    const pending = app.send();
    await refused.reached;
    work.open();
    await until('the handler to end', () => app.events.some(isEnd));
    refused.open();
    const { status, headers } = await pending;
    expect({ status, retryAfter: headers['retry-after'], retry: (await app.send()).json }).toEqual({
      status: 409,
      retryAfter: '1',
      retry: { run: 2 },
    });
  });

  it('ignores the refusal of a try that was given up', async () => {
    const [claim, work] = [gate(), gate()];
    const app = await startRoute(adapter, (given) => work.pass().then(() => numbered(given)), {
      module: { store: slowAtFirst(claim.pass) },
      decorators: retryingAfter(claim.reached, async () => undefined),
    });
    const pending = app.send();
    await work.reached;
    claim.open();
    await app.seen('contention');
    work.open();
    const first = await pending;
    expect(first.json).toEqual({ run: 1 });
    expectReplay(first, await app.send());
  });
});

it.each([
  ['Nest', startRoute],
  ['the plugin', startPlainRoute],
])(
  "does not start the handler while a timeout's answer is in Fastify's onSend, with %s",
  async (_name, start) => {
    const [claim, sending] = [gate(), gate()];
    const timeouts = [(reply) => void claim.reached.then(() => void reply.code(503).send())];
    const app = await start('Fastify', numbered, {
      module: { store: slowAtFirst(claim.pass) },
      onFastify(fastify) {
        fastify.addHook('onRequest', async (_request, reply) => timeouts.pop()?.(reply));
        fastify.addHook('onSend', sending.pass);
      },
    });
    const pending = app.send();
    await sending.reached;
    claim.open();
    await until('the claim to be made', () => app.events.length > 0);
    sending.open();
    await pending;
    await until('the key to be settled', () => app.events.some(isEnd));
    expect(app.runs).toBe(0);
  },
);
