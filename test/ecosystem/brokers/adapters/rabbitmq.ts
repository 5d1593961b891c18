import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, EventPattern, Payload, Transport } from '@nestjs/microservices';
import { Idempotent } from 'nestjs-idempotency';
import type { Adapter } from '../adapter.js';
import { openAmqp, queueOptionsFor } from './amqp.js';

export const rabbitmq: Adapter = {
  broker: 'rabbitmq',
  redelivery: 'broker',
  canAskAgain: true,
  open: (url, queue) => openAmqp(url, queue, (data) => ({ pattern: 'paid', data })),
  async consume({ url, queue, options, root, work }) {
    @Controller()
    class Events {
      /** When the work throws, it leaves its message unsettled. */
      @EventPattern<string>('paid') @Idempotent(options) async handle(
        @Payload() payload,
        @Ctx() context,
      ) {
        context.getChannelRef()[(await work(payload)) ? 'ack' : 'nack'](context.getMessage());
      }
    }
    const queueOptions = queueOptionsFor(queue);
    const app = await NestFactory.createMicroservice(root({ controllers: [Events] }), {
      transport: Transport.RMQ,
      options: { urls: [url], queue, queueOptions, noAck: false, prefetchCount: 1 },
    });
    await app.listen();
    return app;
  },
};
