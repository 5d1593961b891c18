import { randomUUID } from 'node:crypto';
import { useLedger } from './ledger.js';
import { instanceOn } from './instances.js';
import { until } from './servers/process.js';
import { afterTest } from './tools.js';

/** A provider that charges once for each key, and what the follow-ups `refund` and `paid` have been given. */
export class Shop {
  readonly charges = new Map<string, { id: number; isRefunded: boolean }>();
  readonly refunds: { data; key; stepKey; tenant }[] = [];
  readonly paid: { data; key; stepKey; tenant }[] = [];

  /** How many charges stand. */
  get taken() {
    return [...this.charges.values()].filter(({ isRefunded }) => !isRefunded).length;
  }

  charge(key: string = randomUUID()) {
    if (!this.charges.has(key)) {
      this.charges.set(key, { id: this.charges.size + 1, isRefunded: false });
    }
    return { id: this.charges.get(key)!.id };
  }

  register(service) {
    service.followUp('refund', (call) => {
      this.refunds.push(call);
      const charge = this.charges.get(call.stepKey);
      if (charge) charge.isRefunded = true;
    });
    service.followUp('paid', (call) => void this.paid.push(call));
  }

  /** `after` runs inside the step, once the provider has charged. */
  chargeIn(attempt, { step = 'charge', after = (): unknown => undefined } = {}) {
    const charge = async () => {
      const made = this.charge(attempt.deriveKey(step));
      await after();
      return made;
    };
    return attempt.step(step, charge, { transactional: false, undo: 'refund' });
  }
}

/** The work's lease is not renewed, so a gate in it stands for a process that is paused or dead. */
export const STALLING = { lease: 150, maxRunTime: 1 };

/** A shop on PostgreSQL, whose orders are the rows of the ledger. Call it inside a suite. */
export function useShop() {
  const ledger = useLedger();

  /** Has every row fall due, as if an hour had passed. */
  const skipWaiting = (store) =>
    ledger.pool().query(`UPDATE "${store.info.prefix}_outbox" SET due_at = now()`);

  function openInstance(store, options = {}) {
    const instance = instanceOn(store, { transactional: true, ...options });
    afterTest(() => instance.service.close());
    return instance;
  }

  async function open(options = {}) {
    const [store, shop] = [await ledger.newStore(), new Shop()];
    const instance = openInstance(store, options);
    const { service } = instance;
    shop.register(service);
    /** `between` runs after the charge, and before the order. */
    const checkout =
      (between = (): unknown => undefined) =>
      async (attempt) => {
        const charge = await shop.chargeIn(attempt);
        await between();
        await ledger.write(attempt.tx);
        await attempt.afterCommit('paid', charge);
        return charge;
      };
    return Object.assign(instance, {
      store,
      shop,
      checkout,
      /** What is left once all that waits has had its turn. */
      async books() {
        await service.runFollowUps();
        await skipWaiting(store);
        await service.runFollowUps();
        return { orders: await ledger.rows(), taken: shop.taken, events: shop.paid.length };
      },
      untilAbandoned: (key = 'key') =>
        until(
          'the lease to lapse',
          async () => (await service.inspect(key))?.state === 'abandoned',
        ),
    });
  }

  return { ...ledger, open, openInstance, skipWaiting };
}

export const SOLD = { orders: 1, taken: 1, events: 1 };
export const NOTHING = { orders: 0, taken: 0, events: 0 };

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}
