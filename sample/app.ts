import {
  Module,
  ValidationPipe,
  type INestApplication,
  type NestApplicationOptions,
  type Type,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Transport, type RmqOptions } from '@nestjs/microservices';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { IdempotencyModule } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { config } from './config.js';
import { Connections, ConnectionsModule } from './connections.js';
import { ReceiptsController } from './consumers/receipts.controller.js';
import { OperationsController } from './operations.controller.js';
import { OrdersController } from './orders/orders.controller.js';
import { shopOf } from './tenants/api-key.guard.js';

const { databaseUrl, rabbitmqUrl } = config;

// Loaded on demand, so that the app takes orders with no ORM installed.
const payments = databaseUrl
  ? [(await import('./payments/payments.module.js')).PaymentsModule]
  : [];

const idempotency = IdempotencyModule.forRootAsync({
  inject: [Connections],
  useFactory: ({ store, database }: Connections) => ({
    store,
    transactions: database && { run: (work) => database.transaction(work) },
    strict: true, // refuse a call that has no shop
    tenant: shopOf, // two shops may use the same key
    scope: false, // a key belongs to the whole shop, and not to one of its users
    lease: config.lease,
    undoAfter: config.undoAfter,
  }),
});

@Module({
  imports: [ConnectionsModule, idempotency, ...payments],
  controllers: [
    OrdersController,
    OperationsController,
    ...(rabbitmqUrl ? [ReceiptsController] : []),
  ],
})
export class AppModule {}

/** Starts everything but the HTTP listener. */
export async function createApp(
  root: Type = AppModule,
  options?: NestApplicationOptions,
): Promise<INestApplication> {
  // A webhook's signature covers the bytes as they were sent.
  const app = await NestFactory.create(root, { rawBody: true, ...options });
  app.useGlobalPipes(new ValidationPipe({ transform: true }));

  const document = SwaggerModule.createDocument(
    app,
    new DocumentBuilder().setTitle('Orders').build(),
  );
  SwaggerModule.setup('docs', app, documentIdempotency(app, document));

  if (rabbitmqUrl) {
    app.connectMicroservice<RmqOptions>({
      transport: Transport.RMQ,
      options: { urls: [rabbitmqUrl], queue: 'receipts', noAck: false, prefetchCount: 20 },
    });
  }
  await app.enableShutdownHooks().init();
  return app.startAllMicroservices();
}
