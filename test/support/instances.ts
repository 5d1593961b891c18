import { createIdempotency } from 'nestjs-idempotency/core';
import { observe } from './apps.js';
import { sleep } from './clock.js';
import { down, gate, logger, STORE_METHODS } from './tools.js';

/**
 * One instance's way to a store. While `frozen`, calls queue in order, as they do in a driver.
 * While `cut`, they fail. `sent` lists the calls that were made.
 */
export function lineTo(store) {
  const queue: (() => void)[] = [];
  const line = {
    state: 'open' as 'open' | 'frozen' | 'cut',
    sent: [] as { method: string; key: string; bytes: number }[],
    count: (method) => line.sent.filter((call) => call.method === method).length,
    restore() {
      line.state = 'open';
      for (const go of queue.splice(0)) go();
    },
    store: Object.fromEntries(
      STORE_METHODS.map((method) => [
        method,
        async (key, claim, record) => {
          line.sent.push({ method, key, bytes: record?.length ?? 0 });
          if (line.state === 'cut') return down();
          if (line.state === 'frozen') await new Promise<void>((go) => queue.push(go));
          return store[method](key, claim, record);
        },
      ]),
    ),
  };
  return line;
}

/** A store that takes this long over each call, and serves one at a time. */
export function slowStore(store, milliseconds: number) {
  const pace = { milliseconds };
  let busyUntil = 0;
  const slow =
    (method) =>
    async (...args) => {
      busyUntil = Math.max(busyUntil, performance.now()) + pace.milliseconds;
      await sleep(busyUntil - performance.now());
      return store[method](...args);
    };
  const backlog = () => busyUntil - performance.now();
  const methods = Object.fromEntries(STORE_METHODS.map((name) => [name, slow(name)]));
  return Object.assign(methods, { backlog, pace });
}

/** A call's value, or the code of its refusal without the prefix. */
export const outcomeOf = (call: Promise<unknown>) =>
  call.catch((error) => error.code?.replace('IDEMPOTENCY_', '') ?? error.message);

/** An instance with no Nest, whose runs are counted. */
export function instanceOn(store, options = {}) {
  const service = createIdempotency({ store, logger, ...options });
  const instance = {
    ...observe(service),
    runs: 0,
    call: (key, work: (attempt) => unknown = () => 'ran', callOptions = {}) =>
      outcomeOf(
        service.execute(key, (attempt) => (instance.runs++, work(attempt)), {
          process: 'default',
          ...callOptions,
        }),
      ),
    /** Starts work, which ends with `value` when the function that this gives is called. */
    async begin(key, value: unknown = 'first', callOptions = {}) {
      const work = gate();
      const outcome = instance.call(key, () => work.pass().then(() => value), callOptions);
      await work.reached;
      return () => (work.open(), outcome);
    },
  };
  return instance;
}

export const keys = (count, prefix = 'key') =>
  Array.from({ length: count }, (_, index) => `${prefix}-${index}`);

/** How often each value occurs. */
export function tally(values: unknown[]) {
  const counts: Record<string, number> = {};
  for (const value of values) counts[String(value)] = (counts[String(value)] ?? 0) + 1;
  return counts;
}
