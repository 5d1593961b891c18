// The same small app with no idempotency, with an empty interceptor, with this library, or with the peer.
import { Session } from 'node:inspector/promises';
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  Body,
  Controller,
  Get,
  Module,
  Param,
  Post,
  type DynamicModule,
  type NestInterceptor,
} from '@nestjs/common';
import { APP_INTERCEPTOR, NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency';
import { createStore, memoryInUse, ORDER } from './subject.js';

export interface Stats {
  runs: number;
  /** Microseconds */
  cpu: number;
}

interface Peer {
  Idempotent(): MethodDecorator;
  NodeIdempotencyModule: { forRootAsync(options: object): DynamicModule };
}

const { ADAPTER, LIBRARY, STORE = 'memory', STORE_URL, PORT = '' } = process.env;

async function setUp(): Promise<{ imports: DynamicModule[]; protect?: MethodDecorator }> {
  if (LIBRARY === 'ours') {
    return {
      imports: [IdempotencyModule.forRoot({ store: await createStore(STORE, STORE_URL) })],
      protect: Idempotent(),
    };
  }
  if (LIBRARY !== 'peer') return { imports: [] };
  const peer = createRequire(import.meta.url)('@node-idempotency/nestjs') as Peer;
  const storage = { adapter: STORE, options: { url: STORE_URL } };
  return {
    imports: [peer.NodeIdempotencyModule.forRootAsync({ storage })],
    protect: peer.Idempotent(),
  };
}

const { imports, protect = (): void => undefined } = await setUp();
let runs = 0;

@Controller()
class Orders {
  @Post('orders')
  @protect
  create(@Body() _order: unknown): object {
    runs++;
    return ORDER;
  }

  @Post('undecorated')
  undecorated(@Body() _order: unknown): object {
    runs++;
    return ORDER;
  }

  @Get('stats')
  stats(): Stats {
    const { user, system } = process.cpuUsage();
    return { runs, cpu: user + system };
  }

  @Get('profile/:seconds')
  async profile(@Param('seconds') seconds: string): Promise<object> {
    const session = new Session();
    session.connect();
    await session.post('Profiler.enable');
    await session.post('Profiler.start');
    await sleep(Number(seconds) * 1000);
    return (await session.post('Profiler.stop')).profile;
  }

  @Get('memory')
  memory(): Promise<number> {
    return memoryInUse();
  }
}

const empty: NestInterceptor = { intercept: (_context, next) => next.handle() };

@Module({
  imports,
  controllers: [Orders],
  providers: LIBRARY === 'interceptor' ? [{ provide: APP_INTERCEPTOR, useValue: empty }] : [],
})
class Root {}

const options = { logger: false } as const;
const app = await (ADAPTER === 'Fastify'
  ? NestFactory.create(Root, new FastifyAdapter(), options)
  : NestFactory.create(Root, options));
await app.listen(PORT, '127.0.0.1');
