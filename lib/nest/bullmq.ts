import { DelayedError, type Job } from 'bullmq';
import { IdempotencyError, isRefusal } from '../core/errors.js';
import type { IdempotentOptions, Selector } from '../core/options/options.js';
import { Idempotent } from '../idempotent.decorator.js';
import { passOn, type Consumer } from '../messaging/consumers/consumer.js';
import { OWN_CONSUMER } from '../messaging/consumers/index.js';
import { LEFT_TO_SENDER } from '../messaging/message.js';
import type { Ending } from '../messaging/try.js';

/** The members of a BullMQ job that are used. */
export type PostponableJob = Pick<Job, 'moveToDelayed' | 'token'>;

/**
 * Runs `work`. If its key is in use or the store is down, the job goes back to the delayed set
 * for `retryAfter`, which spends none of its attempts.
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
  try {
    return await work();
  } catch (error) {
    if (!isRefusal(error) || error.retryAfter === undefined) throw error;
    await job.moveToDelayed(Date.now() + error.retryAfter, job.token);
    throw new DelayedError();
  }
}

const worker: Consumer = {
  isEvent: false,
  hasHeaders: false,
  describe: ([job]) => ({
    payload: job,
    redelivery: LEFT_TO_SENDER,
    place: `job ${(job as Job | undefined)?.id}`,
    answer: (ending) => postponeIfRefused(job as Job, () => Promise.resolve(ending).then(resultOf)),
  }),
};

function resultOf(ending: Ending): unknown {
  if (!('error' in ending)) return passOn(ending);
  if (ending.outcome === 'settled') return undefined;
  if (ending.outcome === 'never' && ending.error instanceof IdempotencyError) {
    // BullMQ fails a job at once for an error of this name, and the app's listeners still get its class and code.
    Object.assign(ending.error, { name: 'UnrecoverableError' });
  }
  throw ending.error;
}

/**
 * `@Idempotent()` for `WorkerHost.process`. A duplicate is postponed, and holds no worker while it waits.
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
