import { scheduler } from 'node:timers/promises';
import { RouterModule, type ApplicationConfig, type ModulesContainer } from '@nestjs/core';
import { misuse } from '../../errors.js';
import type { Runtime } from '../../runtime.js';
import { keepJsonBodies } from '../../http/request/fingerprint.js';
import { frontInterceptor } from '../front.interceptor.js';
import {
  controllersOf,
  countModulesProviding,
  guardEarlierInterceptors,
  providersOf,
  whenInstancesExist,
} from '../internals/container.js';
import { watchServers } from '../internals/rpc-servers.js';
import { bindCalls } from './bind.js';
import { HandlerRegistry } from './registry.js';

/** Runs as a provider's factory: by `onModuleInit`, Nest has already built the routes. */
export async function discoverHandlers(
  runtime: Runtime,
  modules: ModulesContainer,
  application: ApplicationConfig,
): Promise<HandlerRegistry> {
  if (countModulesProviding(modules, HandlerRegistry) > 1) {
    throw misuse(
      'IdempotencyModule is imported more than once. It is global, so import it in the root module only.',
    );
  }

  const registry = new HandlerRegistry(runtime, (isWanted) =>
    providersOf(modules).flatMap(({ token, instance }) => (isWanted(token) ? [instance] : [])),
  );
  // Its constructor, which runs beside this factory, gives the modules their paths.
  if (countModulesProviding(modules, RouterModule) > 0) await scheduler.yield();
  for (const { host, modulePath } of controllersOf(modules)) registry.add(host, true, modulePath);
  for (const { host } of providersOf(modules)) if (host) registry.add(host, false);

  bindCalls(registry.handlers);
  guardEarlierInterceptors(application, modules, HandlerRegistry, frontInterceptor(registry));
  if (registry.handlers.some(({ route, origin }) => route || origin.source === 'graphql')) {
    keepJsonBodies(runtime);
  }
  whenInstancesExist(application, () =>
    runtime.transactions.findLibraries(providersOf(modules).map(({ instance }) => instance)),
  );
  if (registry.handlers.some(({ origin }) => origin.source === 'message')) {
    await watchServers(modules, runtime.retryQueue);
  }
  return registry;
}
