// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import { VersioningType } from '@nestjs/common';
import {
  APP_INTERCEPTOR,
  DiscoveryService,
  type ApplicationConfig,
  type ModulesContainer,
} from '@nestjs/core';
import type { Class } from '../../codecs/codec.js';
import { rawOf, type HttpRequest } from '../../http/request/request.js';
import { metadata, NEST } from './metadata.js';

/** A request-scoped class has only a stand-in as its `instance`, on which no constructor has run. */
export function listControllers(
  modules: ModulesContainer,
): { host: Class; instance: object; modulePath?: string; isScoped: () => boolean }[] {
  const pathKey = NEST.modulePath + modules.applicationId;
  return new DiscoveryService(modules).getControllers().map((wrapper) => ({
    host: wrapper.metatype as Class,
    instance: wrapper.instance as object,
    modulePath: wrapper.host && (metadata(pathKey, wrapper.host.metatype) as string | undefined),
    isScoped: () => !wrapper.isDependencyTreeStatic(),
  }));
}

/** There is no `host` for what `useFactory` and `useValue` provide. */
export function listProviders(
  modules: ModulesContainer,
): { token: unknown; host?: Class; instance: unknown }[] {
  return new DiscoveryService(modules).getProviders().map((wrapper) => ({
    token: wrapper.token,
    host: wrapper.metatype?.prototype && !wrapper.inject ? (wrapper.metatype as Class) : undefined,
    instance: wrapper.instance as unknown,
  }));
}

/** The providers and the controllers. One that is scoped is only a stand-in. */
export function listInstances(
  modules: ModulesContainer,
): { instance: object; isScoped: () => boolean }[] {
  const discovery = new DiscoveryService(modules);
  return [...discovery.getProviders(), ...discovery.getControllers()]
    .filter(({ instance }) => typeof instance === 'object' && instance !== null)
    .map((wrapper) => ({
      instance: wrapper.instance as object,
      isScoped: () => wrapper.isTransient || !wrapper.isDependencyTreeStatic(),
    }));
}

/**
 * Whether an `APP_INTERCEPTOR` will come before that of the module which provides `ours`. Nest registers
 * them in the order of their modules, once all providers exist.
 */
export function hasEarlierGlobalInterceptor(modules: ModulesContainer, ours: Class): boolean {
  const first = new DiscoveryService(modules)
    .getProviders()
    .find(({ token }) => typeof token === 'string' && token.startsWith(APP_INTERCEPTOR));
  return first !== undefined && !first.host?.providers.has(ours);
}

/**
 * Calls back, perhaps more than once, when every provider exists and before any hook or message. Nest has no
 * hook for that moment, but it then registers the `APP_INTERCEPTOR` providers, of which ours is one.
 */
export function whenInstancesExist(application: ApplicationConfig, callback: () => void): void {
  const add = application.addGlobalInterceptor.bind(application);
  application.addGlobalInterceptor = (interceptor): void => {
    add(interceptor);
    callback();
  };
}

export function firstGlobal(application: ApplicationConfig): object | undefined {
  return application.getGlobalInterceptors()[0];
}

export function isLastGlobal(application: ApplicationConfig, interceptor?: object): boolean {
  return (
    application.getGlobalRequestInterceptors().length === 0 &&
    application.getGlobalInterceptors().at(-1) === interceptor
  );
}

/** The API version that a request asks for, unless that is in its path. */
export function versionOf(
  application: ApplicationConfig,
  request: HttpRequest,
): string | string[] | undefined {
  const versioning = application.getVersioning();
  switch (versioning?.type) {
    case VersioningType.HEADER:
      return request.headers[versioning.header.toLowerCase()];
    case VersioningType.MEDIA_TYPE:
      return request.headers.accept;
    case VersioningType.CUSTOM:
      return versioning.extractor(rawOf(request));
    default:
      return undefined;
  }
}
