// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import { VersioningType, type NestInterceptor } from '@nestjs/common';
import { APP_INTERCEPTOR, type ApplicationConfig, type ModulesContainer } from '@nestjs/core';
import type { Class } from '../../codecs/codec.js';
import { rawOf, type HttpRequest } from '../../http/request/request.js';
import { metadata, NEST } from './metadata.js';

/** A request-scoped class has only a stand-in as its `instance`, on which no constructor has run. */
export function controllersOf(
  modules: ModulesContainer,
): { host: Class; instance: object; modulePath?: string; isScoped: () => boolean }[] {
  return [...modules.values()].flatMap((module) =>
    Array.from(module.controllers.values(), (wrapper) => ({
      host: wrapper.metatype as Class,
      instance: wrapper.instance,
      modulePath: metadata(NEST.modulePath + modules.applicationId, module.metatype) as
        string | undefined,
      isScoped: () => !wrapper.isDependencyTreeStatic(),
    })),
  );
}

/** There is no `host` for what `useFactory` and `useValue` provide. */
export function providersOf(
  modules: ModulesContainer,
): { token: unknown; host?: Class; instance: unknown }[] {
  return [...modules.values()].flatMap((module) =>
    Array.from(module.providers.values(), ({ token, metatype, inject, instance }) => ({
      token,
      host: metatype?.prototype && !inject ? (metatype as Class) : undefined,
      instance,
    })),
  );
}

export function countModulesProviding(modules: ModulesContainer, token: Class): number {
  return [...modules.values()].filter((module) => module.providers.has(token)).length;
}

/**
 * Nest registers the `APP_INTERCEPTOR` providers in the order of their modules, once all providers
 * exist. If any comes before the module that provides `ours`, this puts `guard` before them all.
 */
export function guardEarlierInterceptors(
  application: ApplicationConfig,
  modules: ModulesContainer,
  ours: Class,
  guard: NestInterceptor,
): void {
  for (const { providers } of modules.values()) {
    if (providers.has(ours)) return;
    const tokens = [...providers.keys()];
    if (tokens.some((token) => typeof token === 'string' && token.startsWith(APP_INTERCEPTOR))) {
      return application.addGlobalInterceptor(guard);
    }
  }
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

export function isFirstGlobal(application: ApplicationConfig, interceptor: object): boolean {
  return application.getGlobalInterceptors()[0] === interceptor;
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
