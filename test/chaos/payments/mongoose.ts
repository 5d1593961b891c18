import { randomInt } from 'node:crypto';
import { Body, Controller, Post } from '@nestjs/common';
import mongoose, { type ClientSession } from 'mongoose';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import { charge, FakeProvider } from '../../../sample/payments/fake-provider.js';
import { Receipt } from '../../../sample/payments/ledger.js';
import { NewPayment } from '../../../sample/payments/payments.controller.js';
import type { AppConnection } from './database.js';

/** The sample's handler, written for Mongoose. */
export async function connectMongoose(url: string): Promise<Omit<AppConnection, 'store'>> {
  const connection = mongoose.createConnection(url, { appName: String(process.pid) });
  const schema = new mongoose.Schema(
    { entry: Number, charge: String, reference: String, amount: Number },
    { versionKey: false },
  );
  const Ledger = connection.model('Ledger', schema, 'ledger');
  await Ledger.init();

  @Controller('payments')
  class MongoosePayments {
    constructor(private readonly provider: FakeProvider) {}

    @Post()
    @Idempotent({ required: true, transactional: true, type: Receipt })
    async pay(
      @Body() { reference, amount }: NewPayment,
      @CurrentAttempt() attempt: Attempt<ClientSession>,
    ): Promise<Receipt> {
      const { id } = await attempt.step(
        'charge',
        () => charge(this.provider.url, { reference, amount }, attempt.deriveKey('charge')),
        { transactional: false },
      );
      // A number of its own for each run, so that a second run gives a second answer.
      const row = { entry: randomInt(2 ** 47), charge: id, reference, amount };
      await new Ledger(row).save({ session: attempt.tx });
      return Object.assign(new Receipt(), row);
    }
  }

  return {
    Payments: MongoosePayments,
    transaction: (work) => connection.transaction(work, { writeConcern: { w: 'majority' } }),
  };
}
