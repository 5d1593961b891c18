import { createRequire } from 'node:module';
import { SQS } from '@aws-sdk/client-sqs';
import { Injectable } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Idempotent } from 'nestjs-idempotency';
import { KEY_HEADER, type Adapter, type Consuming } from '../adapter.js';

const RECEIVES = 3;

/** It is told all that it would otherwise look for elsewhere, such as in a metadata service. */
const clientFor = (endpoint: string) =>
  new SQS({
    endpoint,
    region: 'us-east-1',
    credentials: { accessKeyId: 'dummy', secretAccessKey: 'dummy' },
    defaultsMode: 'standard',
  });

const urlOf = (endpoint: string, queue: string) => `${endpoint}/123456789012/${queue}`;

/** Only in a worker's process: it is CommonJS and requires Nest, which Jest does not allow. */
export const loadNestjsSqs = () => createRequire(import.meta.url)('@ssut/nestjs-sqs');

export function startSqs({ url, queue, root }: Consuming, provider, more = {}) {
  const consumer = {
    name: 'orders',
    queueUrl: urlOf(url, queue),
    sqs: clientFor(url),
    messageAttributeNames: ['All'],
    waitTimeSeconds: 1,
    ...more,
  };
  const imports = [loadNestjsSqs().SqsModule.register({ consumers: [consumer] })];
  return NestFactory.createApplicationContext(root({ imports, providers: [provider] }));
}

export const sqs: Adapter = {
  broker: 'sqs',
  redelivery: 'broker',
  canAskAgain: true,
  triesBeforeDead: RECEIVES,
  async open(url, queue) {
    const client = clientFor(url);
    await client.createQueue({ QueueName: `${queue}-dead` });
    const deadLetterTargetArn = `arn:aws:sqs:us-east-1:123456789012:${queue}-dead`;
    const RedrivePolicy = JSON.stringify({ deadLetterTargetArn, maxReceiveCount: RECEIVES });
    await client.createQueue({
      QueueName: queue,
      Attributes: { VisibilityTimeout: '2', RedrivePolicy },
    });
    const count = async (name) => {
      const { Attributes = {} } = await client.getQueueAttributes({
        QueueUrl: urlOf(url, name),
        AttributeNames: ['ApproximateNumberOfMessages', 'ApproximateNumberOfMessagesNotVisible'],
      });
      return Object.values(Attributes).reduce((sum, each) => sum + Number(each), 0);
    };
    return {
      publish: (payload, key) =>
        client.sendMessage({
          QueueUrl: urlOf(url, queue),
          MessageBody: JSON.stringify(payload),
          MessageAttributes: key ? { [KEY_HEADER]: { DataType: 'String', StringValue: key } } : {},
        }),
      countLeft: () => count(queue),
      countDead: () => count(`${queue}-dead`),
      close: () => client.destroy(),
    };
  },
  consume: handling(),
};

function handling({ options = {}, consumer = {}, resultFor = (message): unknown => message } = {}) {
  return (given: Consuming) => {
    const { SqsMessageHandler } = loadNestjsSqs();
    @Injectable()
    class Handler {
      @SqsMessageHandler('orders')
      @Idempotent({ ...given.options, ...options })
      async handle(message) {
        return (await given.work(JSON.parse(message.Body))) ? resultFor(message) : {};
      }
    }
    return startSqs(given, Handler, consumer);
  };
}

const entity = () => ({ entry: 1 });

export const optionalKey = {
  ...sqs,
  consume: handling({
    options: { required: false },
    resultFor: entity,
    consumer: { shouldDeleteMessages: false },
  }),
};
export const keyInBody: Adapter = {
  ...sqs,
  async open(...place) {
    const queue = await sqs.open(...place);
    return {
      ...queue,
      publish: (payload, idempotencyKey, lane) =>
        queue.publish(Object.assign({ idempotencyKey }, payload), undefined, lane),
    };
  },
  consume: handling({ options: { fingerprint: true }, resultFor: () => undefined }),
};
export const returnsEntity = { ...sqs, consume: handling({ resultFor: entity }) };
export const alwaysAcknowledges = {
  ...sqs,
  consume: handling({ resultFor: entity, consumer: { alwaysAcknowledge: true } }),
};
