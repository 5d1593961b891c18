import { DelayedError, type Job } from 'bullmq';
import type { IdempotentOptions, Selector } from '../core/options/options.js';
import { isRefusal } from '../core/errors.js';
import { wrappers } from './discovery/declarations.js';
import { copyMethodMetadata, type Method } from './internals/metadata.js';
import { Idempotent } from '../idempotent.decorator.js';

/** The members of a BullMQ job that are used. */
export type PostponableJob = Pick<Job, 'moveToDelayed' | 'token'>;

/**
 * Runs `work`. If its key is in use or the store is down, the job goes back to the delayed set
 * for `retryAfter`, which spends none of its attempts.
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

/** `@Idempotent()` for `WorkerHost.process`. A duplicate is postponed, and holds no worker while it waits. */
export function IdempotentJob(
  options: IdempotentOptions & { key: string | Selector },
): MethodDecorator {
  return (target, name, descriptor: PropertyDescriptor): void => {
    Idempotent({ ...options, onConflict: options.onConflict ?? 'reject' })(
      target,
      name,
      descriptor,
    );
    const process = descriptor.value as Method;
    const wrapper: Method = function (...args) {
      return postponeIfRefused(
        args[0] as PostponableJob,
        () => process.apply(this, args) as Promise<unknown>,
      );
    };
    wrappers.set(wrapper, {});
    descriptor.value = copyMethodMetadata(wrapper, process);
  };
}
