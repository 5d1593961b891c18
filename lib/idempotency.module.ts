import {
  Module,
  type DynamicModule,
  type FactoryProvider,
  type ModuleMetadata,
  type Provider,
} from '@nestjs/common';
import { APP_INTERCEPTOR, ModulesContainer } from '@nestjs/core';
import { IdempotencyConfigError } from './core/options/config.error.js';
import type { IdempotencyOptions } from './core/options/options.js';
import { checkOptions } from './core/options/options.schema.js';
import type { IdempotencyStore } from './core/engine/store.js';
import { HandlerRegistry } from './nest/discovery/registry.js';
import { IdempotencyInterceptor } from './idempotency.interceptor.js';
import { IdempotencyService } from './idempotency.service.js';
import { Runtime } from './core/runtime.js';
import { MemoryStore } from './stores/memory.store.js';
import { discoverHandlers } from './nest/discovery/discover.js';
import { WiringModule } from './nest/discovery/wiring.module.js';

/** The injection token of the store, which a test can override. */
export const IDEMPOTENCY_STORE = Symbol('IDEMPOTENCY_STORE');

const OPTIONS = Symbol('IDEMPOTENCY_OPTIONS');

/** A provider that makes the options, for `useClass` and `useExisting`. */
export interface IdempotencyOptionsFactory {
  createIdempotencyOptions(): IdempotencyOptions | Promise<IdempotencyOptions>;
}

/** Options of `forRootAsync()`: one of `useFactory`, `useClass` and `useExisting`. */
export interface IdempotencyAsyncOptions
  extends
    Pick<ModuleMetadata, 'imports'>,
    Partial<Pick<FactoryProvider<IdempotencyOptions>, 'useFactory' | 'inject'>> {
  useClass?: new (...args: never[]) => IdempotencyOptionsFactory;
  useExisting?: string | symbol | (abstract new (...args: never[]) => IdempotencyOptionsFactory);
}

/** Import it once, in the root module. It is global. */
@Module({})
export class IdempotencyModule {
  static forRoot(options: IdempotencyOptions = {}): DynamicModule {
    return this.forRootAsync({ useFactory: () => options });
  }

  static forRootAsync(options: IdempotencyAsyncOptions): DynamicModule {
    return {
      module: IdempotencyModule,
      global: true,
      imports: [...(options.imports ?? []), WiringModule],
      providers: [
        ...optionsProviders(options),
        {
          provide: IDEMPOTENCY_STORE,
          inject: [OPTIONS],
          useFactory: ({ store }: IdempotencyOptions): IdempotencyStore =>
            store ?? new MemoryStore(),
        },
        {
          provide: Runtime,
          inject: [OPTIONS, IDEMPOTENCY_STORE],
          useFactory: (checked: IdempotencyOptions, store: IdempotencyStore) =>
            new Runtime(checked, store),
        },
        {
          provide: HandlerRegistry,
          inject: [Runtime, ModulesContainer],
          useFactory: discoverHandlers,
        },
        { provide: APP_INTERCEPTOR, useExisting: IdempotencyInterceptor },
        IdempotencyInterceptor,
        IdempotencyService,
      ],
      exports: [IdempotencyService, IDEMPOTENCY_STORE, HandlerRegistry],
    };
  }
}

function optionsProviders(options: IdempotencyAsyncOptions): Provider[] {
  const { useFactory, inject, useClass, useExisting } = options;
  if ([useFactory, useClass, useExisting].filter(Boolean).length !== 1) {
    const fix = 'Write one of useFactory, useClass and useExisting.';
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'forRootAsync',
      value: options,
      fix,
    });
  }
  const maker = useClass ?? useExisting;
  const create =
    useFactory ??
    ((factory: IdempotencyOptionsFactory): unknown => factory.createIdempotencyOptions());
  const provider: FactoryProvider = {
    provide: OPTIONS,
    inject: maker ? [maker] : inject,
    useFactory: async (...dependencies: [IdempotencyOptionsFactory]): Promise<unknown> => {
      const created = await create(...dependencies);
      checkOptions('module', created);
      return created;
    },
  };
  return useClass ? [useClass, provider] : [provider];
}
