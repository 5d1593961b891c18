import { IdempotencyModule, jsonCodec } from 'nestjs-idempotency';

class Money {
  cents = 0n;
}
class Purchase {
  total = new Money();
}

// #region renamed
// Purchase used to be called Order, and is still stored under that name.
IdempotencyModule.forRoot({ codec: jsonCodec({ classes: { Order: Purchase, Money } }) });
// #endregion
