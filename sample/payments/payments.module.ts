import { Module } from '@nestjs/common';
import { AdminController } from '../admin/admin.controller.js';
import { config } from '../config.js';
import { InboxController } from '../consumers/inbox.controller.js';
import { WebhooksController } from '../webhooks/webhooks.controller.js';
import { CheckoutController } from './checkout.controller.js';
import { FakeProvider } from './fake-provider.js';
import { FulfilmentQueue } from './fulfilment-queue.js';
import { PaymentProvider } from './payment-provider.js';

const { providerUrl, rabbitmqUrl, redisUrl } = config;

/** Everything that needs PostgreSQL. */
@Module({
  controllers: [
    CheckoutController,
    WebhooksController,
    AdminController,
    ...(rabbitmqUrl ? [InboxController] : []),
  ],
  providers: [
    FakeProvider,
    {
      provide: PaymentProvider,
      inject: [FakeProvider],
      useFactory: async (fake: FakeProvider) =>
        new PaymentProvider(providerUrl || (await fake.listen())),
    },
    { provide: FulfilmentQueue, useFactory: () => new FulfilmentQueue(redisUrl) },
  ],
})
export class PaymentsModule {}
