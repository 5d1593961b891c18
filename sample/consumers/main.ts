import { BullModule } from '@nestjs/bullmq';
import { Logger, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Transport, type RmqOptions } from '@nestjs/microservices';
import { IdempotencyModule } from 'nestjs-idempotency';
import { Connections, ConnectionsModule } from '../connections.js';
import { FulfilmentProcessor } from './fulfilment.processor.js';
import { InboxController } from './inbox.controller.js';
import { ReceiptsController } from './receipts.controller.js';

const { DATABASE_URL, REDIS_URL, RABBITMQ_URL } = process.env;
if (!REDIS_URL) throw new Error('Set REDIS_URL, and for the RabbitMQ consumer RABBITMQ_URL too.');

@Module({
  imports: [
    // The orders API's store.
    ConnectionsModule,
    IdempotencyModule.forRootAsync({ useExisting: Connections }),
    BullModule.forRoot({ connection: { url: REDIS_URL } }),
    BullModule.registerQueue({ name: 'fulfilment' }),
  ],
  // The inbox needs a database for its transactions.
  controllers: RABBITMQ_URL ? [ReceiptsController, ...(DATABASE_URL ? [InboxController] : [])] : [],
  providers: [FulfilmentProcessor],
})
class ConsumersModule {}

if (RABBITMQ_URL) {
  const app = await NestFactory.createMicroservice<RmqOptions>(ConsumersModule, {
    transport: Transport.RMQ,
    options: { urls: [RABBITMQ_URL], queue: 'receipts', noAck: false, prefetchCount: 20 },
  });
  await app.enableShutdownHooks().listen();
} else {
  (await NestFactory.createApplicationContext(ConsumersModule)).enableShutdownHooks();
}
Logger.log('The consumers are ready.');
