export { jsonCodec, type JsonCodecOptions } from './codecs/json.codec.js';
export { v8Codec } from './codecs/v8.codec.js';
export { IdempotencyConfigError } from './config/config.error.js';
export type { Duration } from './config/duration.js';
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
} from './config/options.js';
export {
  diffConfig,
  type ConfigChange,
  type ConfigData,
  type ConfigDiff,
  type ConfigSnapshot,
} from './config/snapshot.js';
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
} from './config/validators.js';
export { CurrentAttempt } from './current-attempt.decorator.js';
export type { Attempt } from './engine/attempt.js';
export type { Origin } from './engine/call.js';
export {
  IdempotencyError,
  type ConfigErrorCode,
  type IdempotencyErrorCode,
  type RefusalCode,
} from './engine/errors.js';
export type { EventDetail, FailedOperation, IdempotencyEvent } from './engine/events.js';
export type { Inspection, RunResult } from './engine/executor.js';
export type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  SqlFunction,
  StoreEntry,
  StoreInfo,
  Transaction,
} from './engine/store.js';
export type { Class, Codec } from './engine/values.js';
export { IdempotencyHttpException } from './http/problem.js';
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
export { isReplay } from './is-replay.js';
export { keyValueStore, type KeyValueCache } from './stores/key-value.store.js';
export { MemoryStore, type MemoryStoreOptions } from './stores/memory.store.js';
