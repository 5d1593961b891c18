import { setTimeout as sleep } from 'node:timers/promises';
import * as bullmq from 'bullmq';
import type { Job } from 'bullmq';
import { isRefusal, misuse } from '../errors.js';
import { Idempotent } from '../idempotent.decorator.js';
import { countsStarts, describeJob, postpone } from '../messaging/consumers/bullmq.js';
import type { Consumer } from '../messaging/consumers/consumer.js';
import { OWN_CONSUMER } from '../messaging/consumers/index.js';
import type { IdempotentOptions, Selector } from '../options/options.js';

const { DelayedError } = bullmq;
if (!DelayedError) throw misuse('nestjs-idempotency/bullmq needs bullmq 3.12 or later.');

/** The members of a BullMQ job that are used. */
export type PostponableJob = Pick<Job, 'moveToDelayed' | 'token'>;

/**
 * Runs `work`. If its key is in use or the store is down, the job goes back to the delayed set
 * for `retryAfter`, which spends none of its attempts. A worker that has `maxStartedAttempts` would
 * count that, so there `work` is tried again in place.
 *
 * @example
 * ```ts
 * process(job: Job<Order>) {
 *   return postponeIfRefused(job, () => this.idempotency.execute(job.data.id, () => this.ship(job.data), { process: 'ship' }));
 * }
 * ```
 */
export async function postponeIfRefused<T>(
  job: PostponableJob,
  work: () => Promise<T>,
): Promise<T> {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      const retryAfter = isRefusal(error) ? error.retryAfter : undefined;
      if (retryAfter !== undefined && countsStarts(job)) await sleep(retryAfter);
      else throw (await postpone(job, error)) ? new DelayedError() : error;
    }
  }
}

const worker: Consumer = {
  isEvent: false,
  hasHeaders: false,
  describe: ([job]) => describeJob(job, () => new DelayedError()),
};

/**
 * `@Idempotent()` for `WorkerHost.process`. A duplicate is postponed, and holds no worker while it waits.
 * Once the first job is done, the duplicate completes with that job's result, or with none if it was not kept.
 *
 * - A job's name and the tenant ids in its data count as well as its key, so an order's `ship` and
 *   `refund` jobs each run once. So does each run of a job scheduler or a repeatable job.
 * - Drain the queue before you change how keys are made, or a job that was done runs again.
 * - A worker with `maxStartedAttempts` counts each postponement, so there the job waits in the worker
 *   instead, for up to `maxHoldTime`.
 * - Under a plain `@Idempotent()`, a duplicate first waits in its worker for up to one `lease`.
 *
 * @example
 * ```ts
 * @IdempotentJob({ key: 'data.orderId', process: 'ship' })
 * async process(job: Job<Order>) {}
 * ```
 */
export function IdempotentJob(
  options: IdempotentOptions & { key: string | Selector },
): MethodDecorator {
  return (target, name, descriptor: PropertyDescriptor): void => {
    const onConflict = options.onConflict ?? 'reject';
    Idempotent({ ...options, onConflict })(target, name, descriptor);
    Reflect.defineMetadata(OWN_CONSUMER, worker, target, name);
  };
}
