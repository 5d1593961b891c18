// The app of the payments campaign. It serves the sample's own handler.
import { setTimeout as sleep } from 'node:timers/promises';
import { Body, Controller, Module, Post, ValidationPipe } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { CurrentAttempt, IdempotencyModule, Idempotent, type Attempt } from 'nestjs-idempotency';
import { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { Receipt } from '../../../sample/payments/ledger.js';
import { NewPayment, PaymentsController } from '../../../sample/payments/payments.controller.js';
import { chance } from '../../support/random.js';
import type { AppSettings } from '../rig.js';
import { DATABASES } from './databases.js';

const { seed, instance, lease, storeTimeout, payments } = JSON.parse(
  process.env.SETTINGS!,
) as AppSettings;
const { database, appUrl, storeUrl, providerUrl, isControl } = payments!;
const connection = await DATABASES[database].connect(appUrl, storeUrl);
const { Payments = PaymentsController } = connection;

let pauses = 0;
const pause = () => sleep(chance(seed, instance, pauses++) * 40);

/** The ORM's transaction, with a pause on each side of the commit for the faults to land in. */
function run<T>(work: (tx: unknown) => Promise<T>): Promise<T> {
  return connection.transaction((tx) => work(tx).finally(pause)).finally(pause);
}

/** The control: the sample's handler in an ordinary transaction, which the library does not know of. */
@Controller('payments')
class ControlController {
  constructor(private readonly provider: FakeProvider) {}

  @Post()
  @Idempotent({ required: true, type: Receipt })
  pay(@Body() payment: NewPayment, @CurrentAttempt() attempt: Attempt) {
    return run((tx) => {
      const withTx = new Proxy(attempt, {
        get(target, name) {
          const member = name === 'tx' ? tx : Reflect.get(target, name);
          return typeof member === 'function' ? member.bind(target) : member;
        },
      });
      // Called by hand, a route's method is only its body.
      return new Payments(this.provider).pay(payment, withTx);
    });
  }
}

@Controller()
class ProbeController {
  @Post('probe')
  @Idempotent()
  probe() {}
}

@Module({
  imports: [
    IdempotencyModule.forRoot({
      store: connection.store,
      transactions: { run },
      lease,
      storeTimeout,
      maxRunTime: connection.maxRunTime,
    }),
  ],
  controllers: [isControl ? ControlController : Payments, ProbeController],
  // The campaign's process runs the provider, so that its charges outlive this one.
  providers: [{ provide: FakeProvider, useValue: { url: providerUrl } }],
})
class Root {}

const app = await NestFactory.create(Root, { logger: false });
app.useGlobalPipes(new ValidationPipe({ transform: true }));
await app.listen(process.env.PORT!, '127.0.0.1');
