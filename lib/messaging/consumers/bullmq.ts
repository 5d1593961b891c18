// Checked against BullMQ 6.9 and @nestjs/bullmq 12. Neither is imported, since an app may lack them.
import { IdempotencyError, isRefusal } from '../../errors.js';
import type { ConsumerInput } from '../message-call.js';
import type { DeliveryResult } from '../try.js';
import { returnOrThrow, type ConsumerAdapter, type MethodMessage } from './consumer.js';

/** Whether failed jobs are removed, or how many are kept. */
type Removal = boolean | number | { readonly count?: number };

interface Job {
  readonly id?: string;
  readonly name?: unknown;
  readonly data?: unknown;
  readonly moveToFailed?: unknown;
  readonly attemptsMade?: number;
  readonly attemptsStarted?: number;
  readonly repeatJobKey?: string;
  readonly opts?: { readonly repeat?: unknown; readonly removeOnFail?: Removal };
  /** Of a job that is running, its worker. */
  readonly queue?: {
    readonly closing?: unknown;
    readonly opts?: { maxStartedAttempts?: number; removeOnFail?: Removal };
  };
  readonly token?: string;
  moveToDelayed(timestamp: number, token?: string): Promise<void>;
}

const PROCESSOR = 'bullmq:processor_metadata';
/** Where each start counts, a job must not come straight back to a worker that is shutting down. */
const LONG_POSTPONEMENT = 60_000;

/** The `process` of a `@Processor`, under a plain `@Idempotent()`. */
export const processor: ConsumerAdapter = (key, _declared, method) => {
  if (key !== PROCESSOR || method !== 'process') return undefined;
  // BullMQ knows its DelayedError by the name, and at first did by the message.
  const delayed = (): Error => Object.assign(new Error('DelayedError'), { name: 'DelayedError' });
  return {
    isEvent: false,
    hasHeaders: false,
    describe: (args) => readJob(args) && describeJob(args[0], delayed),
  };
};

/** `delayed` makes the error which tells the worker that its job has been postponed. */
export function describeJob(job: unknown, delayed: () => Error): MethodMessage {
  const { id, opts, queue } = Object(job) as Job;
  const removal = opts?.removeOnFail ?? queue?.opts?.removeOnFail;
  return {
    payload: job,
    redelivery: countsStarts(job) ? 'counted' : 'free',
    keepsRejected: () =>
      removal !== true && (typeof removal === 'object' ? removal.count : removal) !== 0,
    place: `job ${id}`,
    async answer(result): Promise<unknown> {
      const mayPostpone = result.outcome !== 'settled' && 'error' in result;
      return mayPostpone && (await postpone(job, result.error))
        ? Promise.reject(delayed())
        : endJob(result);
    },
  };
}

/** Moves the job to the delayed set, which spends none of its attempts, if the error says to try again. */
export async function postpone(given: unknown, error: unknown): Promise<boolean> {
  const job = given as Job;
  const retryAfter = isRefusal(error) ? error.retryAfter : undefined;
  if (retryAfter === undefined) return false;
  const pause = Math.max(retryAfter, countsStarts(job) ? LONG_POSTPONEMENT : 0);
  await job.moveToDelayed(Date.now() + pause, job.token);
  return true;
}

/**
 * Whether a postponement counts towards the worker's `maxStartedAttempts`, so that the job should be held instead.
 * Not if the worker is closing, since that would wait for a held job.
 */
export function countsStarts(job: unknown): boolean {
  const { queue } = Object(job) as Job;
  return Boolean(queue?.opts?.maxStartedAttempts) && !queue?.closing;
}

/** A job of BullMQ or Bull is an event, whichever method is given it. */
export function readJob([first]: unknown[]): Partial<ConsumerInput> | undefined {
  const job = Object(first) as Job;
  const { id, name, data, attemptsMade = 0, attemptsStarted = 0 } = job;
  if (typeof job.moveToFailed !== 'function' || typeof name !== 'string') return undefined;
  return {
    kind: 'event',
    pattern: name,
    // Each run of a schedule has the same name and data, and an id of its own.
    variant: (job.repeatJobKey ?? job.opts?.repeat) ? id : undefined,
    payloads: [data],
    whole: [data],
    job: { id, isRetried: attemptsMade > 0 || attemptsStarted > 1 },
  };
}

/** BullMQ completes the job if this returns, and fails it if this throws. */
function endJob(result: DeliveryResult): unknown {
  if (!('error' in result)) return returnOrThrow(result);
  if (result.outcome === 'settled') return undefined;
  if (result.outcome === 'rejected' && result.error instanceof IdempotencyError) {
    // BullMQ fails a job at once for an error of this name, and the app's listeners still get its class and code.
    Object.assign(result.error, { name: 'UnrecoverableError' });
  }
  throw result.error;
}
