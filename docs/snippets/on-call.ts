import type { IdempotencyService } from 'nestjs-idempotency';

interface Provider {
  /** The charge that was made with this idempotency key, if there is one. */
  find(key: string): Promise<{ id: string } | undefined>;
}

export async function settlePayments(
  idempotency: IdempotencyService,
  provider: Provider,
): Promise<void> {
  // #region settle
  for await (const { ref } of idempotency.list({ state: 'abandoned', process: 'pay' })) {
    const at = { from: 'ref' } as const;
    // This suits a handler whose last effect is the charge. If steps follow it, `resolve` would skip them.
    const charge = await provider.find(await idempotency.deriveKey(ref, 'charge', at));
    if (charge) await idempotency.resolve(ref, { value: { charge: charge.id } }, at);
    else await idempotency.forget(ref, { ...at, ifState: 'abandoned', keepSteps: true });
  }
  // #endregion
}

export async function address(idempotency: IdempotencyService, ref: string): Promise<void> {
  // #region address
  await idempotency.inspect(ref, { from: 'ref' }); // from list() or an event
  await idempotency.inspect('order-1', { from: 'header', tenant: 'shop-7', scope: 'user-42' });
  await idempotency.inspect('order-1', { process: 'fulfil' }); // from `key`, or a service call
  // #endregion
}

export async function eraseUser(idempotency: IdempotencyService, userId: string): Promise<number> {
  // #region erase
  const { erased, ...left } = await idempotency.erase({ scope: userId });
  // Each other count is of results that it could not erase, such as those of running work.
  if (Object.values(left).some((count) => count > 0)) {
    throw new Error(`Left: ${JSON.stringify(left)}`);
  }
  return erased;
  // #endregion
}
