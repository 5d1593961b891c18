import type { AddressInfo } from 'node:net';
import { expect } from '@jest/globals';
import {
  All,
  Controller,
  Module,
  Req,
  Res,
  UseGuards,
  type DynamicModule,
  type ModuleMetadata,
  type NestApplicationOptions,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  CurrentAttempt,
  IdempotencyModule,
  IdempotencyService,
  Idempotent,
  type IdempotencyEvent,
  type IdempotencyOptions,
  type IdempotentOptions,
} from 'nestjs-idempotency';
import { open, send, type Answer, type Sent } from './client.js';
import { until } from './servers/process.js';
import { afterTest, logger } from './tools.js';

export const ADAPTERS = ['Express', 'Fastify'] as const;
export type AdapterName = (typeof ADAPTERS)[number];

export interface AppSpec extends ModuleMetadata {
  module?: IdempotencyOptions;
  /** In the place of `forRoot(module)`. */
  idempotency?: DynamicModule;
  nest?: NestApplicationOptions;
  /** Runs before the app starts. */
  setUp?: (app) => unknown;
}

/** What a route can be given on any server, with Nest or without. */
export interface PortableSpec {
  module?: IdempotencyOptions;
  options?: IdempotentOptions;
  /** Connect middleware, which runs first. On Fastify it is given the raw request and response. */
  middleware?: ((request, response, next) => unknown)[];
  /** On Fastify, is given the instance before the route is declared. */
  onFastify?: (fastify) => unknown;
  /** Runs where the server authorizes a request. `false` answers 403. */
  guard?: (request) => boolean;
  /** Take the response with `@Res()`, and so answer it. By default the handler has no `@Res()`. */
  ownsResponse?: boolean;
}

export interface RouteSpec extends AppSpec, PortableSpec {
  decorators?: MethodDecorator[];
  /** Take the response with `@Res({ passthrough: true })`, and still return a value. */
  passthrough?: boolean;
  /** More parameter decorators, whose values arrive as `extra`. */
  parameters?: ParameterDecorator[];
}

export function rootModule({ module, idempotency, imports = [], controllers, providers }: AppSpec) {
  @Module({
    imports: [idempotency ?? IdempotencyModule.forRoot(module), ...imports],
    controllers,
    providers,
  })
  class Root {}
  return Root;
}

export function observe<Service extends Pick<IdempotencyService, 'events$'>>(service: Service) {
  const events: IdempotencyEvent[] = [];
  service.events$.subscribe((event) => events.push(event));
  const seen = (type: string) =>
    until(`a ${type} event`, () => events.find((event) => event.type === type));
  return { service, events, seen };
}

/** An app with no HTTP server. */
export async function startContext(spec: AppSpec = {}) {
  const app = await NestFactory.createApplicationContext(rootModule(spec), {
    logger,
    abortOnError: false,
  });
  afterTest(() => app.close());
  return { app, ...observe(app.get(IdempotencyService)) };
}

export async function startApp(adapterName: AdapterName, spec: AppSpec) {
  // Jest loads modules anew for each file, so a file pays only for the adapters that it uses.
  const adapter =
    adapterName === 'Express'
      ? new (await import('@nestjs/platform-express')).ExpressAdapter()
      : new (await import('@nestjs/platform-fastify')).FastifyAdapter({
          forceCloseConnections: true,
        });
  const app = await NestFactory.create(rootModule(spec), adapter, {
    logger,
    abortOnError: false,
    forceCloseConnections: true,
    ...spec.nest,
  });
  afterTest(() => app.close());
  await spec.setUp?.(app);
  await app.listen(0, '127.0.0.1');
  const { port } = app.getHttpServer().address() as AddressInfo;
  return {
    app,
    port,
    server: app.getHttpServer(),
    ...observe(app.get(IdempotencyService)),
    send: (sent?: Sent) => send(port, sent),
    open: (sent?: Sent) => open(port, sent),
  };
}

/** Applies decorators as if they were written above the method, in this order. */
export function decorateMethod({ prototype }, name: string, decorators: MethodDecorator[]) {
  const descriptor = Object.getOwnPropertyDescriptor(prototype, name);
  Object.defineProperty(prototype, name, Reflect.decorate(decorators, prototype, name, descriptor));
}

/** Puts each reply at `request.res`, where Express has its response. */
function linkReplies(fastify) {
  fastify.addHook('onRequest', (request, reply, done) => {
    request.res = reply;
    done();
  });
}

/** An app with one protected handler, for every method on `/things` and `/things/:id`, whose runs are counted. */
export async function startRoute(
  adapter: AdapterName,
  handle: (given) => unknown,
  spec: RouteSpec = {},
) {
  const counter = { runs: 0 };
  const takesResponse = spec.ownsResponse || spec.passthrough;

  @Controller()
  class Things {
    create(@Req() req, @CurrentAttempt() attempt, ...extra) {
      const res = takesResponse ? extra.shift() : req.res;
      return handle({ req, res, raw: res.raw ?? res, attempt, extra, run: ++counter.runs });
    }
  }
  const parameters = [
    ...(takesResponse ? [Res({ passthrough: !spec.ownsResponse })] : []),
    ...(spec.parameters ?? []),
  ];
  parameters.forEach((decorate, index) => decorate(Things.prototype, 'create', 2 + index));
  const { guard } = spec;
  const canActivate = (context) => guard!(context.switchToHttp().getRequest());
  decorateMethod(Things, 'create', [
    All(['things', 'things/:id']),
    ...(guard ? [UseGuards({ canActivate })] : []),
    ...(spec.decorators ?? []),
    Idempotent(spec.options),
  ]);

  const setUp = async (app) => {
    if (adapter === 'Fastify') {
      const fastify = app.getHttpAdapter().getInstance();
      linkReplies(fastify);
      await spec.onFastify?.(fastify);
    }
    for (const middleware of spec.middleware ?? []) app.use(middleware);
    await spec.setUp?.(app);
  };
  const started = await startApp(adapter, { ...spec, setUp, controllers: [Things] });
  return Object.assign(counter, started);
}

/** The raw response, which Fastify is told to leave alone. */
export const hijacked = ({ res, raw }) => (res.hijack?.(), raw);

const PER_CONNECTION = [
  'date',
  'connection',
  'keep-alive',
  'transfer-encoding',
  'content-length',
  'idempotency-replayed',
];

export function expectReplay(first: Answer, second: Answer) {
  const essence = ({ status, headers, bytes }: Answer) => ({
    status,
    headers: Object.fromEntries(
      Object.entries(headers).filter(([name]) => !PER_CONNECTION.includes(name)),
    ),
    body: bytes.toString('latin1'),
  });
  expect(essence(second)).toEqual(essence(first));
  expect({ first: first.replayed, second: second.replayed }).toEqual({
    first: false,
    second: true,
  });
}

export function expectRefusal(answer: Answer, status: number, code: string) {
  expect(answer.json).toEqual({
    type: 'about:blank',
    title: expect.any(String),
    status,
    detail: expect.any(String),
    code: `IDEMPOTENCY_${code}`,
    retryable: status === 409 || status === 503,
  });
  expect(answer.status).toBe(status);
  expect(answer.headers['idempotency-error-code']).toBe(`IDEMPOTENCY_${code}`);
  expect(answer.headers['content-type']).toBe('application/problem+json; charset=utf-8');
  expect(answer.replayed).toBe(false);
}
