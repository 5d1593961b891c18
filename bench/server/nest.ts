import type { Server } from 'node:http';
import { createRequire } from 'node:module';
import {
  Body,
  Controller,
  Get,
  Module,
  Param,
  Post,
  type DynamicModule,
  type ModuleMetadata,
  type NestInterceptor,
} from '@nestjs/common';
import { APP_INTERCEPTOR, NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { createStore } from '../subject.js';
import { placeOrder, probe } from './probes.js';
import type { Launch } from './setup.js';

interface Peer {
  Idempotent(): MethodDecorator;
  NodeIdempotencyModule: { forRootAsync(options: object): DynamicModule };
}

type Protection = ModuleMetadata & { protect?: MethodDecorator };

const EMPTY: NestInterceptor = { intercept: (_context, next) => next.handle() };

async function protectionOf({ library, store = '', url }: Launch): Promise<Protection> {
  switch (library) {
    case 'none':
      return {};
    case 'interceptor':
      return { providers: [{ provide: APP_INTERCEPTOR, useValue: EMPTY }] };
    case 'peer': {
      const peer = createRequire(import.meta.url)('@node-idempotency/nestjs') as Peer;
      const storage = { adapter: store, options: { url } };
      return {
        imports: [peer.NodeIdempotencyModule.forRootAsync({ storage })],
        protect: peer.Idempotent(),
      };
    }
    case 'this': {
      const { IdempotencyModule, Idempotent } = await import('nestjs-idempotency');
      return {
        imports: [IdempotencyModule.forRoot({ store: await createStore(store, url) })],
        protect: Idempotent(),
      };
    }
  }
}

export async function serve(launch: Launch): Promise<Server> {
  const { protect = (): void => undefined, ...parts } = await protectionOf(launch);

  @Controller()
  class Orders {
    @Post('orders')
    @protect
    create(@Body() _order: unknown): object {
      return placeOrder();
    }

    @Post('unprotected')
    unprotected(@Body() _order: unknown): object {
      return placeOrder();
    }

    @Get('probes/:name')
    probe(@Param('name') name: string): Promise<string> {
      return probe(name);
    }
  }

  @Module({ ...parts, controllers: [Orders] })
  class Root {}

  const options = { logger: false } as const;
  const app = await (launch.adapter === 'Fastify'
    ? NestFactory.create(Root, new FastifyAdapter(), options)
    : NestFactory.create(Root, options));
  return (await app.listen(launch.port, '127.0.0.1')) as Server;
}
