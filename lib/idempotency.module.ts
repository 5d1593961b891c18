import {
  ConfigurableModuleBuilder,
  Inject,
  Injectable,
  Logger,
  Module,
  type BeforeApplicationShutdown,
  type ConfigurableModuleAsyncOptions,
  type DynamicModule,
  type FactoryProvider,
  type ModuleMetadata,
  type OnApplicationBootstrap,
  type OnApplicationShutdown,
} from '@nestjs/common';
import { APP_INTERCEPTOR, ApplicationConfig, ModulesContainer } from '@nestjs/core';
import { storeOf } from './create-idempotency.js';
import type { IdempotencyStore } from './engine/store.js';
import { IdempotencyInterceptor } from './idempotency.interceptor.js';
import { IdempotencyService } from './idempotency.service.js';
import { HandlerRegistry } from './nest/discovery/registry.js';
import { discoverHandlers, WiringModule } from './nest/internals/wiring.module.js';
import { ReplayCheck } from './nest/will-replay.js';
import { IdempotencyConfigError } from './options/config.error.js';
import type { IdempotencyOptions } from './options/options.js';
import { checkOptions } from './options/settings.js';
import { Runtime } from './runtime.js';

/**
 * The injection token of the store, which a test can override.
 *
 * @example
 * ```ts
 * Test.createTestingModule({ imports: [AppModule] })
 *   .overrideProvider(IDEMPOTENCY_STORE)
 *   .useValue(new MemoryStore());
 * ```
 */
export const IDEMPOTENCY_STORE = Symbol('IDEMPOTENCY_STORE');

const CHECKED_OPTIONS = Symbol('IDEMPOTENCY_OPTIONS');
const FACTORY_METHOD = 'createIdempotencyOptions';

const { ConfigurableModuleClass, MODULE_OPTIONS_TOKEN } =
  new ConfigurableModuleBuilder<IdempotencyOptions>().setFactoryMethodName(FACTORY_METHOD).build();

Injectable()(IdempotencyService);
Inject(ReplayCheck)(IdempotencyService, undefined, 0);

/** A provider that makes the options, for `useClass` and `useExisting`. */
export interface IdempotencyOptionsFactory {
  /** Called once, at the boot. */
  createIdempotencyOptions(): IdempotencyOptions | Promise<IdempotencyOptions>;
}

/** Options of `forRootAsync()`: one of `useFactory`, `useClass` and `useExisting`. */
export interface IdempotencyAsyncOptions
  extends
    Pick<ModuleMetadata, 'imports'>,
    Partial<Pick<FactoryProvider<IdempotencyOptions>, 'useFactory' | 'inject'>> {
  /**
   * A class that Nest creates, and asks for the options.
   * @default undefined
   */
  useClass?: new (...args: never[]) => IdempotencyOptionsFactory;
  /**
   * A provider of one of the `imports`, which is asked for the options.
   * @default undefined
   */
  useExisting?: string | symbol | (abstract new (...args: never[]) => IdempotencyOptionsFactory);
}

type LifeCycle = OnApplicationBootstrap & BeforeApplicationShutdown & OnApplicationShutdown;

/** The runtime, tied to the log and the life cycle of a Nest app. */
function createNestRuntime(
  options: IdempotencyOptions,
  store: IdempotencyStore,
): Runtime & LifeCycle {
  const logger = new Logger('Idempotency');
  const runtime = new Runtime(options, store, {
    info: (message) => logger.log(message),
    warn: (message) => logger.warn(message),
    error: (message) => logger.error(message),
  });
  return Object.assign(runtime, {
    async onApplicationBootstrap(): Promise<void> {
      const fault = await runtime.start();
      if (!fault) return;
      runtime.followUps.stop();
      throw fault;
    },
    // Apps close their clients in the next phase, so the results are stored in this one.
    beforeApplicationShutdown: () => runtime.drain(),
    onApplicationShutdown: () => runtime.close(),
  });
}

/**
 * Import it once, in the root module. It is global.
 *
 * @example
 * ```ts
 * @Module({ imports: [IdempotencyModule.forRoot({ store: new RedisStore(redis) })] })
 * export class AppModule {}
 * ```
 */
@Module({})
export class IdempotencyModule {
  /**
   * With no options, keys are kept in memory, which is safe within one process only, and is refused in production.
   *
   * With `app.enableShutdownHooks()`, a shutdown waits for running work to save its result. With hung work and a
   * silent store, that can take over a minute. If a consumer of your own calls the service, stop it in
   * `onModuleDestroy`.
   *
   * @example
   * ```ts
   * IdempotencyModule.forRoot({ store: new RedisStore(redis), ttl: '24h' });
   * ```
   */
  static forRoot(options: IdempotencyOptions = {}): DynamicModule {
    return this.forRootAsync({ useFactory: () => options });
  }

  /**
   * For options that need other providers.
   *
   * @example
   * ```ts
   * IdempotencyModule.forRootAsync({
   *   imports: [RedisModule],
   *   inject: [Redis],
   *   useFactory: (redis: Redis) => ({ store: new RedisStore(redis) }),
   * });
   * ```
   */
  static forRootAsync(options: IdempotencyAsyncOptions): DynamicModule {
    const { useFactory, useClass, useExisting } = options;
    if ([useFactory, useClass, useExisting].filter(Boolean).length !== 1) {
      const fix = 'Write one of useFactory, useClass and useExisting.';
      throw new IdempotencyConfigError('INVALID_OPTION', {
        option: 'forRootAsync',
        value: options,
        fix,
      });
    }
    const { imports = [], providers = [] } = ConfigurableModuleClass.registerAsync(
      options as ConfigurableModuleAsyncOptions<IdempotencyOptions, typeof FACTORY_METHOD>,
    );
    return {
      module: IdempotencyModule,
      global: true,
      imports: [...imports, WiringModule],
      providers: [
        ...providers,
        {
          provide: CHECKED_OPTIONS,
          inject: [MODULE_OPTIONS_TOKEN],
          useFactory: (given: unknown): unknown => {
            checkOptions('module', given);
            return given;
          },
        },
        { provide: IDEMPOTENCY_STORE, inject: [CHECKED_OPTIONS], useFactory: storeOf },
        {
          provide: Runtime,
          inject: [CHECKED_OPTIONS, IDEMPOTENCY_STORE],
          useFactory: createNestRuntime,
        },
        {
          provide: HandlerRegistry,
          inject: [Runtime, ModulesContainer, ApplicationConfig],
          useFactory: discoverHandlers,
        },
        { provide: APP_INTERCEPTOR, useExisting: IdempotencyInterceptor },
        IdempotencyInterceptor,
        ReplayCheck,
        IdempotencyService,
      ],
      exports: [IdempotencyService, IDEMPOTENCY_STORE, HandlerRegistry, ReplayCheck],
    };
  }
}
