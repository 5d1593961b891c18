export * from './core.js';
export { IdempotencyInterceptor } from './idempotency.interceptor.js';
export {
  IDEMPOTENCY_STORE,
  IdempotencyModule,
  type IdempotencyAsyncOptions,
  type IdempotencyOptionsFactory,
} from './idempotency.module.js';
export { Idempotent, IdempotentWebhook, SkipIdempotency } from './idempotent.decorator.js';
export { CurrentAttempt, isReplay } from './nest/current-call.js';
export { FollowUp } from './nest/follow-up.decorator.js';
export { IdempotencyHttpException } from './nest/exceptions.js';
