import type { Server } from 'node:http';
import express from 'express';
import fastify from 'fastify';
import { createIdempotency } from 'nestjs-idempotency/core';
import { createStore } from '../subject.js';
import { placeOrder, probe } from './probes.js';
import type { Launch } from './setup.js';

export async function serve({ adapter, store, url, port }: Launch): Promise<Server> {
  const idempotency = store && createIdempotency({ store: await createStore(store, url) });
  if (adapter === 'Fastify') {
    const app = fastify();
    if (idempotency) await app.register(idempotency.fastify());
    app.post('/orders', (_request, reply) => void reply.code(201).send(placeOrder()));
    app.get<{ Params: { name: string } }>('/probes/:name', ({ params }) => probe(params.name));
    await app.listen({ port, host: '127.0.0.1' });
    return app.server;
  }
  const app = express().use(express.json());
  if (idempotency) app.use(idempotency.middleware());
  return app
    .post('/orders', (_request, response) => {
      response.status(201).json(placeOrder());
    })
    .get('/probes/:name', async ({ params }, response) => response.send(await probe(params.name)))
    .listen(port, '127.0.0.1');
}
