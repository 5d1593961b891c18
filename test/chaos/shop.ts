// The checkout of the database workloads: the sample's own with TypeORM, and otherwise the same by hand.
import { ConflictException } from '@nestjs/common';
import type { Attempt } from 'nestjs-idempotency';
import type { Cart } from '../../sample/payments/cart.js';
import type { CheckoutController } from '../../sample/payments/checkout.controller.js';
import type { FulfilmentQueue } from '../../sample/payments/fulfilment-queue.js';
import type { PaymentProvider } from '../../sample/payments/payment-provider.js';
import type { Order } from '../../sample/payments/tables.js';

/** So many that buyers seldom wait for a row. The first few soon sell out. */
export const STOCK = Array.from({ length: 200 }, (_, number) => ({
  item: `item-${number}`,
  units: number < 12 ? number : 1_000_000,
}));

/** No index is unique, so that a second run shows as a second order. */
export const SQL_TABLES = [
  'CREATE TABLE orders (id serial PRIMARY KEY, customer text, item text, charge text)',
  'CREATE TABLE stock (item varchar(16) PRIMARY KEY, units integer)',
  `INSERT INTO stock VALUES ${STOCK.map(({ item, units }) => `('${item}', ${units})`).join()}`,
];

export type OpenShop = (
  provider: PaymentProvider,
  queue: FulfilmentQueue,
) => Pick<CheckoutController, 'refund' | 'publish'> & {
  checkout(cart: Cart, attempt: Attempt<never>): Promise<Order>;
};

/** `place` takes a unit of stock and writes the order. It gives the order's id, unless the item has sold out. */
export function shopWith<Tx>(
  place: (tx: Tx, order: Omit<Order, 'id'>) => Promise<number | undefined>,
): OpenShop {
  return (provider, queue) => ({
    async checkout(cart, attempt) {
      const pay = () => provider.charge(cart, attempt.deriveKey('charge'));
      const charge = await attempt.step('charge', pay, { transactional: false, undo: 'refund' });
      const order = { customer: cart.customer, item: cart.item, charge: charge.id };
      const id = await place(attempt.tx, order);
      if (id === undefined) throw new ConflictException('Sold out');
      await attempt.afterCommit('paid', { orderId: id });
      return { id, ...order };
    },
    async refund({ data, stepKey, key }) {
      const charge = data ?? (await provider.findCharge(stepKey));
      if (charge) await provider.refund(charge.id, key);
    },
    publish: ({ data, key }) => queue.add('ship', data, { jobId: key }),
  });
}
