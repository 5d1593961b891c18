import { Inject, Injectable, type OnModuleInit } from '@nestjs/common';
import { HttpAdapterHost, ModulesContainer } from '@nestjs/core';
import { prepareTransports } from '../calls/message.js';
import { REGISTRY, type Injected } from '../calls/method.js';
import { misuse } from '../engine/errors.js';
import type { Class } from '../engine/values.js';
import { methodOf } from '../handlers/declarations.js';
import type { Handler } from '../handlers/handler.js';
import { interceptorsOf, NEST } from '../handlers/nest-metadata.js';
import { misplaced } from '../handlers/plan.js';
import { HandlerRegistry } from '../handlers/registry.js';
import { markEntry } from '../http/entry-marker.js';
import { addCaptureHook, type FastifyInstance } from '../http/fastify-hook.js';
import type { Runtime } from '../runtime/runtime.js';
import { claimInterceptor, LocateInterceptor } from './claim.interceptor.js';

/** Runs as a provider's factory: by `onModuleInit`, Nest has already built the routes. */
export async function discoverHandlers(
  runtime: Runtime,
  modules: ModulesContainer,
): Promise<HandlerRegistry> {
  const all = [...modules.values()];
  if (all.filter((module) => module.providers.has(HandlerRegistry)).length > 1) {
    throw misuse(
      'IdempotencyModule is imported more than once. It is global, so import it in the root module only.',
    );
  }

  const registry = new HandlerRegistry(runtime);
  for (const { metatype } of all.flatMap((module) => [...module.controllers.values()])) {
    registry.add(metatype as Class, true);
  }
  for (const { metatype, inject } of all.flatMap((module) => [...module.providers.values()])) {
    if (metatype?.prototype && !inject) registry.add(metatype as Class, false);
  }

  for (const handler of registry.handlers) bindClaimInterceptor(handler);
  if (registry.handlers.some(({ origin }) => origin.source === 'message'))
    await prepareTransports();
  return registry;
}

/** Last in the list, in whatever order the decorators were written. */
function bindClaimInterceptor({ member, name, origin: { source } }: Handler): void {
  if (source === 'method') return;
  const method = methodOf(member);
  const isLocated = [method, member.host].some((target) =>
    interceptorsOf(target).includes(LocateInterceptor),
  );
  if (source !== 'http' && !isLocated) {
    throw misplaced(
      name,
      'An override or another decorator has replaced the decorated method. Write @Idempotent() on this one, above its other decorators.',
    );
  }
  const isKept = (interceptor: unknown): boolean =>
    interceptor !== claimInterceptor && !(source === 'http' && interceptor === LocateInterceptor);
  Reflect.defineMetadata(
    NEST.interceptors,
    [...interceptorsOf(method).filter(isKept), claimInterceptor],
    method,
  );
  if (source === 'http') markEntry(member);
}

/** What cannot be wired until the HTTP adapter, or the providers' instances, exist. */
@Injectable()
export class LateWiring implements OnModuleInit {
  private isHooked = false;

  constructor(
    @Inject(HandlerRegistry) private readonly registry: HandlerRegistry,
    @Inject(ModulesContainer) private readonly modules: ModulesContainer,
    @Inject(HttpAdapterHost) private readonly adapterHost: HttpAdapterHost,
  ) {
    // As early as may be, to come before the app's own hooks. A testing module gets its adapter late.
    this.hookFastify();
    (adapterHost as Partial<HttpAdapterHost>).init$?.subscribe(() => this.hookFastify());
  }

  onModuleInit(): void {
    this.hookFastify();
    for (const module of this.modules.values()) {
      for (const { instance } of module.providers.values()) this.adopt(instance);
    }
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
    if (!prototype || !Reflect.hasMetadata(REGISTRY, prototype) || (instance as Injected)[REGISTRY])
      return;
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
