// Checked against Nest 10.0, 10.4, 11.2 and 12.7, for when each hook runs and when the adapter exists.
//
// The library's part in an app's boot, in the order in which it happens.
import { scheduler } from 'node:timers/promises';
import { Inject, Module, type NestModule, type OnModuleInit } from '@nestjs/common';
import { ApplicationConfig, HttpAdapterHost, ModulesContainer, RouterModule } from '@nestjs/core';
import type { Class } from '../../codecs/codec.js';
import { misuse } from '../../errors.js';
import { addCaptureHook, type OnSendHooks } from '../../http/platforms/fastify.adapter.js';
import { keepJsonBodies } from '../../http/request/fingerprint.js';
import type { Runtime } from '../../runtime.js';
import {
  bindMessagesAndMutations,
  bindMethod,
  bindRoute,
  hideParameterFromOverrides,
  isClaimBound,
} from '../discovery/bind.js';
import { HandlerRegistry } from '../discovery/registry.js';
import { registerFollowUps } from '../follow-up.decorator.js';
import { watchMutations } from '../graphql/answer.js';
import { FrontInterceptor } from '../interceptors.js';
import { REGISTRY, type Injected } from '../method-wrapper.js';
import {
  hasEarlierGlobalInterceptor,
  isLastGlobal,
  listControllers,
  listProviders,
  whenInstancesExist,
} from './container.js';
import { watchServers } from './rpc-servers.js';

/** Runs as a provider's factory: by `onModuleInit`, Nest has already built the routes. */
export async function discoverHandlers(
  runtime: Runtime,
  modules: ModulesContainer,
  application: ApplicationConfig,
): Promise<HandlerRegistry> {
  const countProviders = (wanted: Class): number =>
    listProviders(modules).filter(({ token }) => token === wanted).length;
  if (countProviders(HandlerRegistry) > 1) {
    throw misuse(
      'IdempotencyModule is imported more than once. It is global, so import it in the root module only.',
    );
  }

  const registry = new HandlerRegistry(runtime, (isWanted) =>
    listProviders(modules).flatMap(({ token, instance }) => (isWanted(token) ? [instance] : [])),
  );
  // RouterModule's constructor, which runs beside this factory, gives the modules their paths.
  if (countProviders(RouterModule) > 0) await scheduler.yield();
  for (const { host, modulePath } of listControllers(modules)) registry.add(host, true, modulePath);
  for (const { host } of listProviders(modules)) if (host) registry.add(host, false);

  registry.handlers.forEach(bindMethod);
  bindMessagesAndMutations(registry.handlers);
  if (hasEarlierGlobalInterceptor(modules, HandlerRegistry)) {
    application.addGlobalInterceptor(new FrontInterceptor(registry));
  }
  if (registry.handlers.some(({ route, origin }) => route || origin.source === 'graphql')) {
    keepJsonBodies(runtime);
  }
  let hasFollowUps = false;
  whenInstancesExist(application, () => {
    runtime.transactions.findLibraries(listProviders(modules).map(({ instance }) => instance));
    if (!hasFollowUps) registerFollowUps(modules, runtime.followUps);
    hasFollowUps = true;
  });
  if (registry.handlers.some(({ origin }) => origin.source === 'message')) {
    await watchServers(modules, runtime.retryQueue);
  }
  return registry;
}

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
    const { registry } = this;
    const isLast = isLastGlobal(this.application, registry.globalInterceptor);
    for (const handler of registry.handlers.filter(({ route }) => route)) {
      const hasInner = bindRoute(handler, isLast);
      if (!hasInner) registry.noteNoInnerInterceptors(handler);
    }
    for (const { host, instance } of listControllers(this.modules)) {
      hideParameterFromOverrides(host, instance);
    }
  }

  onModuleInit(): void {
    this.hookFastify();
    for (const { instance } of listProviders(this.modules)) this.adopt(instance);
    for (const { host, instance, isScoped } of listControllers(this.modules)) {
      this.registry.refuseReplacedMethods(host, isScoped() ? undefined : instance);
    }
  }

  /** GraphQLModule has built its schema by now. */
  onApplicationBootstrap(): void {
    if (!this.registry.handlers.some(({ origin }) => origin.source === 'graphql')) return;
    for (const { host, instance } of listProviders(this.modules)) {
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
