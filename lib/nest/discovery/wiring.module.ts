import { Inject, Module, type NestModule, type OnModuleInit } from '@nestjs/common';
import { ApplicationConfig, HttpAdapterHost, ModulesContainer } from '@nestjs/core';
import { REGISTRY, type Injected } from '../method-wrapper.js';
import { misuse } from '../../core/errors.js';
import type { Class } from '../../core/engine/values.js';
import { methodOf } from './declarations.js';
import { interceptorsOf, NEST } from '../internals/metadata.js';
import { HandlerRegistry } from './registry.js';
import { hideMarker, markEntry } from '../internals/entry-parameter.js';
import { addCaptureHook, type FastifyInstance } from '../../http/platforms/fastify-hook.js';
import { bindClaimInterceptor, claimInterceptor, LocateInterceptor } from '../claim.interceptor.js';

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

  /**
   * Nest calls this after `useGlobalInterceptors`, and just before it builds the routes. Each
   * interceptor costs Nest more than a claim does, so a route gets the inner one only if another
   * lies between it and the global one.
   */
  configure(): void {
    this.markEntries();
    const isLastGlobal =
      this.application.getGlobalRequestInterceptors().length === 0 &&
      this.application.getGlobalInterceptors().at(-1) === this.registry.globalInterceptor;

    for (const handler of this.registry.handlers.filter(({ origin }) => origin.source === 'http')) {
      const method = methodOf(handler.member);
      Reflect.defineMetadata(
        NEST.interceptors,
        interceptorsOf(method).filter((each) => each !== LocateInterceptor),
        method,
      );
      const own = [handler.member.host, method].flatMap(interceptorsOf);
      if (
        isLastGlobal &&
        own.every((each) => each === LocateInterceptor || each === claimInterceptor)
      ) {
        this.registry.directRoutes.add(handler);
      } else {
        bindClaimInterceptor(handler);
      }
    }
  }

  onModuleInit(): void {
    this.hookFastify();
    for (const module of this.modules.values()) {
      for (const { instance } of module.providers.values()) this.adopt(instance);
    }
    for (const { host, instance } of this.controllers()) {
      this.registry.reportReplacedMethods(host, instance);
    }
  }

  private controllers(): { host: Class; instance: object }[] {
    return [...this.modules.values()].flatMap((module) =>
      Array.from(module.controllers.values(), ({ metatype, instance }) => ({
        host: metatype as Class,
        instance,
      })),
    );
  }

  private markEntries(): void {
    for (const { member, origin } of this.registry.handlers) {
      if (origin.source === 'http') markEntry(member);
    }
    for (const { host, instance } of this.controllers()) hideMarker(host, instance);
  }

  private hookFastify(): void {
    const { httpAdapter } = this.adapterHost as Partial<HttpAdapterHost>;
    if (this.isHooked || httpAdapter?.getType() !== 'fastify') return;
    this.isHooked = true;
    addCaptureHook(httpAdapter.getInstance<FastifyInstance>());
  }

  /** Nest injects nothing into what `useFactory` and `useValue` provide. */
  private adopt(instance: unknown): void {
    const prototype =
      typeof instance === 'object' &&
      instance !== null &&
      (Object.getPrototypeOf(instance) as object | null);
    if (
      !prototype ||
      !Reflect.hasMetadata(REGISTRY, prototype) ||
      (instance as Injected)[REGISTRY]
    ) {
      return;
    }
    (instance as Injected)[REGISTRY] = this.registry;
    const handlers = this.registry.add(prototype.constructor as Class, false)?.values() ?? [];
    for (const handler of handlers) {
      if (
        handler.origin.source !== 'method' &&
        !interceptorsOf(methodOf(handler.member)).includes(claimInterceptor)
      ) {
        throw misuse(
          `${handler.name} is @Idempotent(), so provide its class itself, not through useFactory or useValue.`,
        );
      }
    }
  }
}
