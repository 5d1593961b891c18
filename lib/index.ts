export { jsonCodec, type JsonCodecOptions } from './core/codecs/json.codec.js';
export { v8Codec } from './core/codecs/v8.codec.js';
export { IdempotencyConfigError } from './core/options/config.error.js';
export type { Duration } from './core/options/duration.js';
export type {
  EncryptionOptions,
  ExecuteOptions,
  IdempotencyOptions,
  IdempotentOptions,
  LookupOptions,
  MetricsHooks,
  PolicyOptions,
  Selector,
  SelectorOptions,
  WaitOptions,
} from './core/options/options.js';
export {
  diffConfig,
  type ConfigChange,
  type ConfigData,
  type ConfigDiff,
  type ConfigSnapshot,
} from './core/options/snapshot.js';
export {
  all,
  allowedKeyHeaders,
  any,
  keyHeaderPattern,
  maxTtl,
  minTtl,
  ttlRange,
  type ConfigValidator,
  type PresetValidator,
} from './core/options/validators.js';
export { CurrentAttempt } from './nest/current-attempt.decorator.js';
export type { Attempt } from './core/engine/attempt.js';
export type { Origin } from './core/engine/call.js';
export {
  IdempotencyError,
  type ConfigErrorCode,
  type IdempotencyErrorCode,
  type RefusalCode,
} from './core/errors.js';
export type { EventDetail, FailedOperation, IdempotencyEvent } from './core/events/events.js';
export type { Inspection, RunResult } from './core/engine/executor.js';
export type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  SqlFunction,
  StoreEntry,
  StoreInfo,
  Transaction,
} from './core/engine/store.js';
export type { Class, Codec } from './core/engine/values.js';
export { IdempotencyHttpException } from './http/response/problem.js';
export { IdempotencyInterceptor } from './idempotency.interceptor.js';
export {
  IDEMPOTENCY_STORE,
  IdempotencyModule,
  type IdempotencyAsyncOptions,
  type IdempotencyOptionsFactory,
} from './idempotency.module.js';
export {
  IdempotencyService,
  type IdempotencyKey,
  type ProtectedHandler,
} from './idempotency.service.js';
export { Idempotent, SkipIdempotency } from './idempotent.decorator.js';
export { isReplay } from './nest/is-replay.js';
export { keyValueStore, type KeyValueCache } from './stores/key-value.store.js';
export { MemoryStore, type MemoryStoreOptions } from './stores/memory.store.js';
