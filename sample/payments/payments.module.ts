import { Module } from '@nestjs/common';
import { DataSource } from 'typeorm';
import { AdminController } from '../admin/admin.controller.js';
import { config } from '../config.js';
import { Connections } from '../connections.js';
import { InboxController } from '../consumers/inbox.controller.js';
import { WebhooksController } from '../webhooks/webhooks.controller.js';
import { FakeProvider } from './fake-provider.js';
import { PaymentsController } from './payments.controller.js';

const { providerUrl, rabbitmqUrl } = config;

/** Everything that needs the ledger, and so PostgreSQL. */
@Module({
  controllers: [
    PaymentsController,
    WebhooksController,
    AdminController,
    ...(rabbitmqUrl ? [InboxController] : []),
  ],
  providers: [
    {
      provide: DataSource,
      inject: [Connections],
      useFactory: ({ database }: Connections) => database,
    },
    providerUrl ? { provide: FakeProvider, useValue: { url: providerUrl } } : FakeProvider,
  ],
})
export class PaymentsModule {}
