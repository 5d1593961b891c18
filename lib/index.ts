export * from './core.js';
export { IdempotencyInterceptor } from './idempotency.interceptor.js';
export {
  IDEMPOTENCY_STORE,
  IdempotencyModule,
  type IdempotencyAsyncOptions,
  type IdempotencyOptionsFactory,
} from './idempotency.module.js';
export { Idempotent, IdempotentWebhook, SkipIdempotency } from './idempotent.decorator.js';
export { CurrentAttempt } from './nest/current-attempt.decorator.js';
export { IdempotencyHttpException } from './nest/http-exception.js';
export { isReplay } from './nest/is-replay.js';
