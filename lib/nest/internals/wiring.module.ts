// Checked against Nest 10.0, 10.4, 11.2 and 12.7, for when each hook runs and when the adapter exists.
import { Inject, Module, type NestModule, type OnModuleInit } from '@nestjs/common';
import { ApplicationConfig, HttpAdapterHost, ModulesContainer } from '@nestjs/core';
import type { Class } from '../../codecs/codec.js';
import { misuse } from '../../errors.js';
import { addCaptureHook, type OnSendHooks } from '../../http/platforms/fastify.adapter.js';
import { controllersOf, isLastGlobal, providersOf } from './container.js';
import { REGISTRY, type Injected } from '../method-wrapper.js';
import { bindMethod, bindRoute, hideEntryParameter, isClaimBound } from '../discovery/bind.js';
import { watchMutations } from '../mutation-answer.js';
import { HandlerRegistry } from '../discovery/registry.js';

/** What cannot be wired until the HTTP adapter, the global interceptors or the providers' instances exist. */
@Module({})
export class WiringModule implements NestModule, OnModuleInit {
  private isHooked = false;

  constructor(
    @Inject(HandlerRegistry) private readonly registry: HandlerRegistry,
    @Inject(ApplicationConfig) private readonly application: ApplicationConfig,
    @Inject(ModulesContainer) private readonly modules: ModulesContainer,
    @Inject(HttpAdapterHost) private readonly adapterHost: HttpAdapterHost,
  ) {
    // As early as may be, to come before the app's own hooks. A testing module gets its adapter late.
    this.hookFastify();
    (adapterHost as Partial<HttpAdapterHost>).init$?.subscribe(() => this.hookFastify());
  }

  /** Nest calls this after `useGlobalInterceptors`, and just before it builds the routes. */
  configure(): void {
    const { handlers, globalInterceptor, claimedGlobally } = this.registry;
    for (const handler of handlers.filter(({ route }) => route)) {
      const needsInner = bindRoute(handler, isLastGlobal(this.application, globalInterceptor));
      if (!needsInner) claimedGlobally.add(handler);
    }
    for (const { host, instance } of controllersOf(this.modules)) {
      hideEntryParameter(host, instance);
    }
  }

  onModuleInit(): void {
    this.hookFastify();
    for (const { instance } of providersOf(this.modules)) this.adopt(instance);
    for (const { host, instance, isScoped } of controllersOf(this.modules)) {
      this.registry.refuseReplacedMethods(host, isScoped() ? undefined : instance);
    }
  }

  /** GraphQLModule has built its schema by now. */
  onApplicationBootstrap(): void {
    if (!this.registry.handlers.some(({ origin }) => origin.source === 'graphql')) return;
    for (const { host, instance } of providersOf(this.modules)) {
      if (host?.name === 'GraphQLSchemaHost') watchMutations(instance);
    }
  }

  private hookFastify(): void {
    const { httpAdapter } = this.adapterHost as Partial<HttpAdapterHost>;
    if (this.isHooked || httpAdapter?.getType() !== 'fastify') return;
    this.isHooked = true;
    addCaptureHook(httpAdapter.getInstance<OnSendHooks>());
  }

  /** Nest injects nothing into what `useFactory` and `useValue` provide. */
  private adopt(instance: unknown): void {
    if (typeof instance !== 'object' || instance === null) return;
    const prototype = Object.getPrototypeOf(instance) as object | null;
    const isDecorated = prototype && Reflect.hasMetadata(REGISTRY, prototype);
    if (!isDecorated || (instance as Injected)[REGISTRY]) return;

    (instance as Injected)[REGISTRY] = this.registry;
    const handlers = this.registry.add(prototype.constructor as Class, false)?.values() ?? [];
    for (const handler of handlers) {
      bindMethod(handler);
      if (handler.origin.source === 'method' || isClaimBound(handler)) continue;
      throw misuse(
        `${handler.name} is @Idempotent(), so provide its class itself, not through useFactory or useValue.`,
      );
    }
  }
}
