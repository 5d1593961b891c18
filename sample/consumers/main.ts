// The same app as a worker: it opens no port, and also takes the fulfilment queue's jobs.
import { BullModule } from '@nestjs/bullmq';
import { Logger, Module } from '@nestjs/common';
import { AppModule, createApp } from '../app.js';
import { config } from '../config.js';
import { FulfilmentProcessor } from './fulfilment.processor.js';

if (!config.redisUrl) throw new Error('Set REDIS_URL, and for RabbitMQ RABBITMQ_URL too.');

@Module({
  imports: [
    AppModule,
    BullModule.forRoot({ connection: { url: config.redisUrl } }),
    BullModule.registerQueue({ name: 'fulfilment' }),
  ],
  providers: [FulfilmentProcessor],
})
class WorkerModule {}

await createApp(WorkerModule);
Logger.log('The consumers are ready.');
