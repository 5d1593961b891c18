import { createServer, type RequestListener } from 'node:http';
import type { INestApplication } from '@nestjs/common';
import express, { type RequestHandler } from 'express';
import Fastify from 'fastify';
import { IdempotencyService } from 'nestjs-idempotency';
import { webhook, type Attempt, type Idempotency } from 'nestjs-idempotency/core';

declare const idempotency: Idempotency;
declare const app: INestApplication;
declare const legacyRouter: RequestHandler;
declare const router: express.Router;
declare const verifySignature: RequestHandler;
declare const receive: RequestHandler;
declare const handle: RequestListener;

// #region fastify
const fastify = Fastify();
await fastify.register(idempotency.fastify({ required: true }));
fastify.post('/orders', () => ({ id: crypto.randomUUID() }));
// #endregion

// With node:http, call the middleware yourself.
const protect = idempotency.middleware();
createServer((request, response) => protect(request, response, () => handle(request, response)));

// A webhook. Check its signature first.
router.post(
  '/stripe',
  express.raw({ type: 'application/json' }),
  verifySignature,
  idempotency.middleware(webhook({ sender: 'stripe' })),
  receive,
);

// A plain router in a Nest app.
app.use('/legacy', app.get(IdempotencyService).middleware(), legacyRouter);

// A type for request.idempotency. In Fastify, extend FastifyRequest instead.
declare module 'express-serve-static-core' {
  interface Request {
    idempotency: Attempt;
  }
}
