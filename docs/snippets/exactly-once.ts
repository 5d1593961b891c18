import { Body, Controller, Post } from '@nestjs/common';
import { CurrentAttempt, IdempotencyModule, Idempotent, type Attempt } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { DataSource, type EntityManager } from 'typeorm';

class Payment {}
class NewPayment {}

// #region module
IdempotencyModule.forRootAsync({
  inject: [DataSource],
  useFactory: async (db: DataSource) => {
    const store = new PostgresStore(process.env.DATABASE_URL);
    await store.migrate();
    return { store, transactions: { run: (work) => db.transaction(work) } };
  },
});
// #endregion

@Controller('payments')
export class PaymentsController {
  // #region pay
  @Post()
  @Idempotent({ transactional: true, type: Payment })
  pay(@Body() payment: NewPayment, @CurrentAttempt() { tx }: Attempt<EntityManager>) {
    return tx.save(Payment, payment); // this row and the key's record commit together, or neither does
  }
  // #endregion
}
