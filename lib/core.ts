// nestjs-idempotency/core: all that works without Nest.
export { jsonCodec, type JsonCodecOptions } from './codecs/json.codec.js';
export { v8Codec } from './codecs/v8.codec.js';
export type { Attempt, StepOptions } from './engine/attempt.js';
export type { Origin } from './engine/call.js';
export type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  RecordChange,
  SqlFunction,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from './engine/store.js';
export type { Class, Codec } from './codecs/codec.js';
export type { RunResult } from './engine/operation.js';
export {
  IdempotencyError,
  type ConfigErrorCode,
  type IdempotencyErrorCode,
  type RefusalCode,
} from './errors.js';
export type { EventDetail, FailedOperation, IdempotencyEvent } from './events/events.js';
export type { FollowUpCall } from './follow-ups/runner.js';
export type { IdempotencyLogger } from './events/quiet-log.js';
export type { Erasure } from './admin/erase.js';
export type { ListedFollowUp } from './admin/follow-up-list.js';
export type { ListedKey } from './admin/key-list.js';
export type { Inspection, StepInspection } from './admin/lookup.js';
export { IdempotencyConfigError } from './options/config.error.js';
export type { Duration } from './options/duration.js';
export type {
  EraseOptions,
  FollowUpListOptions,
  ForgetOptions,
  ListOptions,
  ResolveOptions,
} from './options/options.js';
export type {
  CallContext,
  EncryptionOptions,
  ExecuteOptions,
  IdempotencyOptions,
  IdempotentOptions,
  LookupOptions,
  MetricsHooks,
  OperationOptions,
  PolicyOptions,
  ReplayedResponse,
  Selector,
  SelectorOptions,
  TenantSelector,
  TransactionOptions,
  WaitOptions,
} from './options/options.js';
export {
  diffConfig,
  type ConfigChange,
  type ConfigData,
  type ConfigDiff,
  type ConfigSnapshot,
} from './options/snapshot.js';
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
} from './options/validators.js';
export type { WebhookSender } from './identity/senders.js';
export { webhook, type WebhookOptions } from './options/webhook.js';
export type { ProtectedHandler } from './runtime.js';
export {
  createIdempotency,
  type CreateIdempotencyOptions,
  type Idempotency,
} from './create-idempotency.js';
export type { IdempotencyPlugin } from './http/platforms/fastify-plugin.js';
export type { IdempotencyMiddleware } from './http/platforms/middleware.js';
export type { GivenResponse, Resolution } from './http/response/resolution.js';
export { IdempotencyService, type IdempotencyKey } from './idempotency.service.js';
export type {
  CompareAndSetBackend,
  ListedValue,
  VersionedValue,
} from './stores/compare-and-set.backend.js';
export { compareAndSetStore } from './stores/compare-and-set.store.js';
export { keyValueStore, type KeyValueCache } from './stores/key-value.store.js';
export { MemoryStore, type MemoryStoreOptions } from './stores/memory.store.js';
