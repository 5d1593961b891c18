import type { ModulesContainer } from '@nestjs/core';
import { prepareTransports } from '../../messaging/delivery.js';
import { misuse } from '../../core/errors.js';
import type { Class } from '../../core/engine/values.js';
import { methodOf } from './declarations.js';
import type { Handler } from '../../core/identity/selectors.js';
import { interceptorsOf } from '../internals/metadata.js';
import { misplaced } from './plan.js';
import { HandlerRegistry } from './registry.js';
import type { Runtime } from '../../core/runtime.js';
import {
  bindClaimInterceptor,
  bindLocateInterceptor,
  LocateInterceptor,
} from '../claim.interceptor.js';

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

  for (const handler of registry.handlers) prepare(handler);
  if (registry.handlers.some(({ origin }) => origin.source === 'message')) {
    await prepareTransports();
  }
  return registry;
}

function prepare(handler: Handler): void {
  const { member, name, origin } = handler;
  if (origin.source === 'method' || origin.source === 'http') return;

  if (
    ![methodOf(member), member.host].some((target) =>
      interceptorsOf(target).includes(LocateInterceptor),
    )
  ) {
    throw misplaced(
      name,
      'An override or another decorator has replaced the decorated method. Write @Idempotent() on this one, above its other decorators.',
    );
  }
  bindLocateInterceptor(handler);
  bindClaimInterceptor(handler);
}
