import { once } from 'node:events';
import type { AddressInfo } from 'node:net';
import { expect, it } from '@jest/globals';
import express from 'express';
import { createIdempotency, MemoryStore } from 'nestjs-idempotency/core';
import { send } from '../support/client.js';
import { until } from '../support/servers/process.js';
import { afterTest, failureOf, gate, logged, logger, tampered } from '../support/tools.js';

async function serve(app) {
  const server = app.listen(0, '127.0.0.1');
  afterTest(() => server.close().closeAllConnections());
  await once(server, 'listening');
  return (server.address() as AddressInfo).port;
}

it.each([
  ['during the claim', true, true],
  ['before the parser, and the handler answers 400', false, true],
  ['before the parser, and nothing answers', false, false],
])('the retry runs if a client hangs up %s', async (_name, holdsClaim, answers) => {
  const [hold, closed, client, store] = [gate(), gate(), new AbortController(), new MemoryStore()];
  const claim = async (key, given) => (holdsClaim && (await hold.pass()), store.claim(key, given));
  const idempotency = createIdempotency({ store: tampered(store, { claim }), lease: 100, logger });
  afterTest(() => idempotency.close());
  const port = await serve(
    express()
      .use((_request, response, next) => (response.on('close', () => void closed.pass()), next()))
      .use(
        idempotency.middleware(answers ? {} : { onAbandoned: 'retry' }),
        (_request, _response, next) => void hold.pass().then(() => next()),
      )
      .use(express.json(), ({ body }, response) => {
        if (body ?? answers) response.status(body ? 201 : 400).end();
      }),
  );
  const body = { amount: 1 };
  const first = failureOf(send(port, { body, signal: client.signal }));
  await hold.reached;
  client.abort();
  await Promise.all([first, closed.reached]);
  hold.open();
  const status = await until('an answer', async () => {
    const retry = await send(port, { body });
    return retry.status !== 409 && retry.status;
  });
  expect(status).toBe(201);
});

it('warns if the user is signed in after the claim', async () => {
  const signIn = (request, response) => ((request.user = { id: 1 }), response.end());
  await send(await serve(express().use(createIdempotency({ logger }).middleware(), signIn)));
  expect(await until('the warning', () => logged('warn')[0])).toContain('Sign the user in first');
});
