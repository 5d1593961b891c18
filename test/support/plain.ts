// Servers with no Nest, which take the same handlers as `startRoute`.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createRequire } from 'node:module';
import type { AddressInfo } from 'node:net';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { jest } from '@jest/globals';
import { HttpException, StreamableFile } from '@nestjs/common';
import express5 from 'express';
import { createIdempotency } from 'nestjs-idempotency/core';
import { observe, type PortableSpec } from './apps.js';
import { open, send, type Sent } from './client.js';
import { LOOPBACK } from './servers/process.js';
import { afterTest, logger } from './tools.js';

/** Jest maps path-to-regexp to the release that Express 5 uses, and Express 4 needs its own. */
function loadExpress4(): typeof express5 {
  const load = createRequire(import.meta.url);
  jest.doMock('path-to-regexp', () => load('express4/node_modules/path-to-regexp'));
  const express = load('express4');
  jest.dontMock('path-to-regexp');
  return express;
}
let express4: typeof express5 | undefined;

export const CONNECT_SERVERS = ['node:http', 'Express 4', 'Express 5'] as const;
export const PLAIN_SERVERS = [...CONNECT_SERVERS, 'Fastify'] as const;
export type PlainName = (typeof PLAIN_SERVERS)[number];

/** The Express whose body parsers a server uses. */
export const expressOf = (name: PlainName) =>
  name === 'Express 4' ? (express4 ??= loadExpress4()) : express5;

/** `createIdempotency`, which logs to `logs` and is closed after the test. */
export function startIdempotency(module: PortableSpec['module'] = {}) {
  const idempotency = createIdempotency({
    logger: { warn: logger.warn, error: logger.error },
    ...module,
  });
  afterTest(() => idempotency.close());
  return idempotency;
}

function clientOf(server) {
  const { port } = server.address() as AddressInfo;
  return {
    port,
    server,
    send: (sent?: Sent) => send(port, sent),
    open: (sent?: Sent) => open(port, sent),
  };
}

export async function listen(listener) {
  const server = createServer(listener).listen(0, LOOPBACK);
  afterTest(() => server.close().closeAllConnections());
  await once(server, 'listening');
  return clientOf(server);
}

/** `setUp` is given a new instance, before it listens. */
export async function startFastify(setUp: (fastify) => unknown) {
  const { default: Fastify } = await import('fastify');
  const fastify = Fastify({ forceCloseConnections: true });
  afterTest(() => fastify.close());
  await setUp(fastify);
  await fastify.listen({ port: 0, host: LOOPBACK });
  return clientOf(fastify.server);
}

/** Like Nest, the servers log every error but an HttpException. */
function logError(error) {
  if (!(error instanceof HttpException)) logger.error(error);
}

function answerError(error, response) {
  logError(error);
  if (response.headersSent) return void (response.writableEnded || response.destroy());
  response.statusCode = error.status ?? 500;
  response.end(error.message);
}

/** Runs Connect middleware in order, the last of which answers. */
export function startConnect(name: PlainName, chain) {
  if (name !== 'node:http') {
    const app = expressOf(name)();
    return listen(app.use(chain, (error, _req, res, _next) => answerError(error, res)));
  }
  return listen((request, response) => {
    const step = (index) => (error?) =>
      error ? answerError(error, response) : chain[index](request, response, step(index + 1));
    step(0)();
  });
}

/** For node:http, the few methods that Express's response and Fastify's reply both have. */
function replyTo(raw) {
  const reply = {
    raw,
    status: (status) => ((raw.statusCode = status), reply),
    header: (name, value) => (raw.setHeader(name, value), reply),
    redirect: (url) => reply.header('location', url).send(),
    send(body?) {
      const isJson = typeof body === 'object' && !Buffer.isBuffer(body);
      if (isJson && !raw.hasHeader('content-type')) {
        reply.header('content-type', 'application/json');
      }
      raw.end(isJson ? JSON.stringify(body) : body);
      return reply;
    },
  };
  return reply;
}

/** Sets a file's headers, and gives what is to be sent. */
function bodyOf(value, res) {
  if (!(value instanceof StreamableFile)) return typeof value === 'number' ? `${value}` : value;
  const { type, disposition, length } = value.getHeaders();
  res.header('content-type', type);
  if (disposition) res.header('content-disposition', disposition);
  if (length) res.header('content-length', length);
  return value.getStream();
}

function startConnectRoute(name: PlainName, idempotency, run, spec: PortableSpec) {
  const { guard = () => true } = spec;
  async function answer(req, raw) {
    const res = name === 'node:http' ? replyTo(raw) : raw;
    const value = await run(req, res);
    if (spec.ownsResponse) return;
    const body = bodyOf(value, res);
    if (body instanceof Readable) await pipeline(body, raw);
    else res.send(body);
  }
  return startConnect(name, [
    ...(spec.middleware ?? []),
    expressOf(name).json(),
    (req, res, next) => (guard(req) ? next() : res.writeHead(403).end()),
    idempotency.middleware(spec.options),
    (req, res, next) => void answer(req, res).catch(next),
  ]);
}

function startFastifyRoute(idempotency, run, spec: PortableSpec) {
  const { guard = () => true } = spec;
  const preHandler = (request, reply, done) => (guard(request) ? done() : reply.status(403).send());
  async function answer(request, reply) {
    const value = await run(request, reply);
    if (!spec.ownsResponse) reply.send(bodyOf(value, reply));
    // Fastify answers for an async handler that does not wait for its reply.
    return reply;
  }
  return startFastify(async (fastify) => {
    fastify.addHook('onError', async (_request, _reply, error) => logError(error));
    for (const middleware of spec.middleware ?? []) {
      fastify.addHook('onRequest', ({ raw }, reply, done) => void middleware(raw, reply.raw, done));
    }
    await fastify.register(idempotency.fastify(spec.options));
    await spec.onFastify?.(fastify);
    for (const path of ['/things', '/things/:id']) fastify.all(path, { preHandler }, answer);
  });
}

/** Like `startRoute`. What the handler returns is sent for it, unless it owns the response. */
export async function startPlainRoute(
  name: PlainName,
  handle: (given) => unknown,
  spec: PortableSpec = {},
) {
  const counter = { runs: 0 };
  const idempotency = startIdempotency(spec.module);
  const run = (req, res) =>
    handle({ req, res, raw: res.raw ?? res, attempt: req.idempotency, run: ++counter.runs });
  const client = await (name === 'Fastify'
    ? startFastifyRoute(idempotency, run, spec)
    : startConnectRoute(name, idempotency, run, spec));
  return Object.assign(counter, observe(idempotency), client);
}
