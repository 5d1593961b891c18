import { processor } from './bullmq.js';
import type { Consumer, ConsumerAdapter } from './consumer.js';
import { golevelup } from './golevelup.js';
import { listeners } from './listeners.js';
import { sqs } from './sqs.js';

/** The metadata key of a consumer that comes with a decorator of our own. */
export const OWN_CONSUMER = Symbol('idempotency consumer');

const own: ConsumerAdapter = (key, consumer: Consumer) =>
  key === OWN_CONSUMER ? consumer : undefined;

const ADAPTERS = [own, golevelup, sqs, listeners, processor];

export function findConsumer(
  metadata: [key: unknown, value: unknown][],
  method: string,
): Consumer | undefined {
  return ADAPTERS.flatMap((adapt) =>
    metadata.flatMap(([key, value]) => adapt(key, value as never, method) ?? []),
  )[0];
}
