import { expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { crashTest } from 'nestjs-idempotency/testing';
import { ADAPTERS, startRoute } from '../../support/apps.js';
import { instanceOn } from '../../support/instances.js';
import { Shop, useShop } from '../../support/shop.js';
import { describeWith, down, failureOf } from '../../support/tools.js';

describeWith(['postgres'], 'crashTest', () => {
  const { newStore, openInstance, write, rows, pool } = useShop();

  /** A checkout with one mistake, or with none. */
  function checkout(shop: Shop, mistake?: string) {
    return async (attempt) => {
      const key =
        mistake === 'a charge with no derived key' ? undefined : attempt.deriveKey('charge');
      const undo = mistake === 'a missing undo' ? undefined : 'refund';
      await attempt.step('charge', () => shop.charge(key), { transactional: false, undo });
      await write(mistake === 'a write outside the transaction' ? pool() : attempt.tx);
      if (mistake === 'an event published from a step') {
        await attempt.step('publish', () => shop.paid.push(attempt.key), { transactional: false });
      } else await attempt.afterCommit('paid');
      return 'order';
    };
  }

  const balanced = (shop: Shop) => async () => {
    const orders = await rows();
    expect({ taken: shop.taken, events: shop.paid.length }).toEqual({
      taken: orders,
      events: orders,
    });
  };

  async function throughService(
    mistake?: string,
    register = (shop: Shop, service) => shop.register(service),
  ) {
    const [{ service }, shop] = [openInstance(await newStore()), new Shop()];
    register(shop, service);
    const run = (key) => service.execute(key, checkout(shop, mistake), { process: 'checkout' });
    return crashTest(service, { run, check: balanced(shop) });
  }

  it('passes a sound checkout at each point, with both endings', async () => {
    const { scenarios } = await throughService();
    expect({
      points: [...new Set(scenarios.map(({ point }) => point))],
      scenarios: scenarios.length,
      orders: await rows(),
    }).toEqual({
      points: [
        'before the effect of the step "charge"',
        'after the effect of the step "charge"',
        'after the record of the step "charge"',
        'before the commit',
        'after the commit',
      ],
      scenarios: 10,
      // The first run, each retry, and the client that left after the commit.
      orders: 7,
    });
  });

  it.each(ADAPTERS)('works through HTTP on %s', async (adapter) => {
    const shop = new Shop();
    const app = await startRoute(adapter, ({ attempt }) => checkout(shop)(attempt), {
      options: { transactional: true },
      module: { store: await newStore() },
    });
    shop.register(app.service);
    const statuses: number[] = [];
    const run = async (key) => statuses.push((await app.send({ key })).status);
    await crashTest(app.service, { run, check: balanced(shop) });
    expect({ statuses, orders: await rows() }).toEqual({
      statuses: [200, ...Array(5).fill([409, 200, 409]).flat()],
      orders: 7,
    });
  });

  it.each([
    [
      'a charge with no derived key',
      'after the effect of the step "charge", and the client retries',
    ],
    ['a missing undo', 'after the effect of the step "charge", and the client never returns'],
    [
      'an event published from a step',
      'before the effect of the step "publish", and the client never returns',
    ],
    ['a write outside the transaction', 'before the commit, and the client retries'],
  ])('catches %s', async (mistake, crash) => {
    await expect(throughService(mistake)).rejects.toThrow(`if the process dies ${crash}`);
  });

  it('names a follow-up that keeps throwing', async () => {
    const broken = (_, service) =>
      ['refund', 'paid'].forEach((name) => service.followUp(name, down));
    await expect(throughService(undefined, broken)).rejects.toThrow(
      'The follow-up "paid" does not succeed. down',
    );
  });

  it('works with no transactions, where it finds an effect outside any step', async () => {
    const [{ service }, shop] = [instanceOn(new MemoryStore()), new Shop()];
    const run = (key) => service.execute(key, () => shop.charge(), { process: 'pay' });
    let calls = 0;
    const check = () => expect(shop.taken).toBe(++calls);
    await expect(crashTest(service, { run, check })).rejects.toThrow(
      'before the result is recorded, and the client retries',
    );
  });

  it('refuses a run that reaches no protected work, so that it cannot pass by testing nothing', async () => {
    const { service } = instanceOn(new MemoryStore());
    const error = await failureOf(crashTest(service, { run() {}, check() {} }));
    expect(error.message).toContain('Check that it sends the key');
  });
});
