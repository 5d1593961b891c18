import { createRequire } from 'node:module';
import { Controller, UseGuards } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, EventPattern, MessagePattern, Payload } from '@nestjs/microservices';
import { AckPolicy, connect, headers as natsHeaders } from 'nats';
import { Idempotent } from 'nestjs-idempotency';
import { startProxy } from '../../../support/servers/proxy.js';
import { headersFor, type Adapter } from '../adapter.js';

function consuming(
  consumerOptions: { manualAck: boolean; ackPolicy?: string; [option: string]: unknown },
  {
    hasSlowGuard = false,
    isSlowToLeave = false,
    renamesSubject = false,
    maxDeliverOnServer = 0,
  } = {},
): Adapter {
  return {
    broker: 'nats',
    redelivery: 'broker',
    canAskAgain: true,
    hasMessageId: true,
    ignoresLanes: true,
    async open(url, queue) {
      const connection = await connect({ servers: url });
      const { streams, consumers } = await connection.jetstreamManager();
      // The server would drop a message whose id it has just seen.
      await streams.add({ name: queue, subjects: [queue], duplicate_window: 100e6 });
      if (maxDeliverOnServer) {
        await consumers.add(queue, {
          durable_name: `workers-${queue}`,
          deliver_subject: `deliver.${queue}`,
          deliver_group: 'workers',
          ack_policy: AckPolicy.Explicit,
          max_deliver: maxDeliverOnServer,
        });
      }
      return {
        publish(payload, key, _lane, msgID) {
          const headers = natsHeaders();
          for (const [name, value] of Object.entries(headersFor(key))) headers.set(name, value);
          return connection.jetstream().publish(queue, JSON.stringify(payload), { headers, msgID });
        },
        async countLeft() {
          const info = await consumers.info(queue, `workers-${queue}`);
          return info.num_pending + info.num_ack_pending;
        },
        countDeliveries: async () =>
          (await consumers.info(queue, `workers-${queue}`)).delivered.consumer_seq,
        ask: async (payload, key) => {
          const headers = natsHeaders();
          for (const [name, value] of Object.entries(headersFor(key))) headers.set(name, value);
          const options = { headers, timeout: 10_000 };
          return (
            await connection.request(`ask.${queue}`, JSON.stringify(payload), options)
          ).json();
        },
        close: () => connection.close(),
      };
    },
    async consume({ url, queue, options, root, work }) {
      // Only in a worker's process: it is CommonJS and requires Nest, which Jest does not allow.
      const { NatsJetStreamServer } = createRequire(import.meta.url)(
        '@nestjs-plugins/nestjs-nats-jetstream-transport',
      );
      const canActivate = () => !hasSlowGuard || work({ id: 'guard', plan: 'waits' });
      @Controller()
      @UseGuards({ canActivate })
      class Events {
        @EventPattern<string>(renamesSubject ? 'alias' : queue) @Idempotent(options) async handle(
          @Payload() payload,
          @Ctx() { message },
        ) {
          if (!(await work(payload))) message.nak();
          else if (consumerOptions.manualAck) message.ack();
        }
        @MessagePattern(`ask.${queue}`) @Idempotent({ process: 'ask' }) answer(payload) {
          return work(payload);
        }
      }
      class Renaming extends NatsJetStreamServer {
        bindEventHandlers() {
          this.messageHandlers.set(queue, this.messageHandlers.get('alias')).delete('alias');
          return super.bindEventHandlers();
        }
      }
      const proxy = isSlowToLeave && (await startProxy(Number(new URL(url).port)));
      const strategy = new (renamesSubject ? Renaming : NatsJetStreamServer)({
        connectionOptions: { servers: proxy ? url.replace(/\d+$/, `${proxy.port}`) : url },
        consumerOptions: {
          durable: 'workers',
          deliverGroup: 'workers',
          deliverTo: queue,
          ackWait: 2000,
          ...(consumerOptions.ackPolicy !== 'None' && { maxDeliver: 3, maxAckPending: 4 }),
          ...consumerOptions,
        },
      });
      const app = await NestFactory.createMicroservice(root({ controllers: [Events] }), {
        strategy,
      });
      await app.listen();
      if (proxy) {
        // Or the subscription is delayed too, and the broker may get its end before it has sent anything.
        await strategy.nc.flush();
        proxy.delay = (_bytes, forward) => void setTimeout(forward, 1500);
      }
      return app;
    },
  };
}

export const jetStream = consuming({ manualAck: true });
export const autoAck = consuming({ manualAck: false });
export const ackAll = consuming({ manualAck: true, ackPolicy: 'All' });
export const ackNone = consuming({ manualAck: false, ackPolicy: 'None' });
export const once = consuming({ manualAck: true, maxDeliver: 1 });
export const onceOnServer = consuming({ manualAck: true }, { maxDeliverOnServer: 1 });
export const guarded = consuming({ manualAck: false, ackPolicy: 'None' }, { hasSlowGuard: true });
export const slowToLeave = consuming(
  { manualAck: true },
  { maxDeliverOnServer: 1, isSlowToLeave: true },
);
export const ordered = consuming({
  manualAck: false,
  ackPolicy: 'None',
  orderedConsumer: true,
  durable: undefined,
  deliverGroup: undefined,
  deliverTo: undefined,
});
export const subclass = consuming({ manualAck: true, maxDeliver: 1 }, { renamesSubject: true });
