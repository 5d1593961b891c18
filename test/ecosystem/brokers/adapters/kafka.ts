import { setTimeout as sleep } from 'node:timers/promises';
import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { EventPattern, KafkaRetriableException, Transport } from '@nestjs/microservices';
import kafkajs, { type Consumer } from 'kafkajs';
import { Idempotent } from 'nestjs-idempotency';
import { headersFor, type Adapter } from '../adapter.js';

process.env.KAFKAJS_NO_PARTITIONER_WARNING = '1';

const PARTITIONS = 4;

/** The mock refuses a member that asks for its partitions after the leader has assigned them. */
const slowAssigner: kafkajs.PartitionAssigner = (given) => {
  const assigner = kafkajs.PartitionAssigners.roundRobin(given);
  return {
    ...assigner,
    assign: (group) =>
      sleep(group.members.length > 1 ? 1500 : 0).then(() => assigner.assign(group)),
  };
};

export function kafkaTransport(url: string, groupId: string) {
  const consumer = {
    groupId,
    sessionTimeout: 6000,
    heartbeatInterval: 500,
    maxWaitTimeInMs: 100,
    partitionAssigners: [slowAssigner],
  };
  return {
    transport: Transport.KAFKA,
    options: {
      client: { brokers: [url] },
      consumer,
      postfixId: '',
      subscribe: { fromBeginning: true },
    },
  } as const;
}

export async function openTopic(url: string, topic: string) {
  const client = new kafkajs.Kafka({ brokers: [url], logLevel: kafkajs.logLevel.NOTHING });
  const [producer, admin] = [client.producer(), client.admin()];
  await Promise.all([producer.connect(), admin.connect()]);
  let sent = 0;
  return {
    send(message: kafkajs.Message) {
      sent++;
      return producer.send({ topic, messages: [{ partition: 0, ...message }] });
    },
    /** For the group that has the topic's name. */
    async countLeft() {
      const [{ partitions }] = await admin.fetchOffsets({ groupId: topic, topics: [topic] });
      return partitions.reduce((left, { offset }) => left - Math.max(0, Number(offset)), sent);
    },
    close: () => Promise.all([producer.disconnect(), admin.disconnect()]),
  };
}

export const kafka: Adapter = {
  broker: 'kafka',
  redelivery: 'broker',
  canAskAgain: true,
  async open(url, queue) {
    const topic = await openTopic(url, queue);
    return {
      ...topic,
      publish: (payload, key, lane) =>
        topic.send({
          value: JSON.stringify(payload),
          headers: headersFor(key),
          partition: lane % PARTITIONS,
        }),
    };
  },
  async consume({ url, queue, options, root, work, noteRejoin }) {
    @Controller()
    class Events {
      @EventPattern<string>(queue) @Idempotent(options) async handle(payload) {
        if (!(await work(payload))) throw new KafkaRetriableException('Not now.');
      }
    }
    const transport = kafkaTransport(url, queue);
    const app = await NestFactory.createMicroservice(root({ controllers: [Events] }), transport);
    await app.listen();
    const [, consumer] = app.unwrap<[unknown, Consumer]>();
    consumer.on(consumer.events.GROUP_JOIN, noteRejoin);
    return app;
  },
};
