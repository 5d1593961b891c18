import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, beforeEach, expect, it, jest } from '@jest/globals';
import { Controller, UseFilters, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { EventPattern, KafkaRetriableException, MessagePattern } from '@nestjs/microservices';
import kafkajs, { type Consumer } from 'kafkajs';
import { IdempotencyService, Idempotent, MemoryStore } from 'nestjs-idempotency';
import { EMPTY, throwError, timeout } from 'rxjs';
import { decorateMethod, observe, rootModule } from '../../support/apps.js';
import { startKafkaMock } from './servers.js';
import { until } from '../../support/servers/process.js';
import { afterTest, describeWith, down, gate, logged, logger } from '../../support/tools.js';
import { kafkaTransport, openTopic } from './adapters/kafka.js';

describeWith(['kcat'], 'over Kafka', () => {
  let url: string, name: string;
  beforeAll(async () => void (url = await startKafkaMock()));
  beforeEach(() => void (name = randomUUID()));

  async function consume({
    options = {},
    module = {},
    pattern = EventPattern as (topic: string) => MethodDecorator,
    filter = undefined as ((error) => unknown) | undefined,
    decorators = [] as MethodDecorator[],
    siblings = [] as (new () => object)[],
  } = {}) {
    const runs: unknown[] = [];
    @Controller()
    class Events {
      handle(payload) {
        return `run ${runs.push(payload)}`;
      }
    }
    decorateMethod(Events, 'handle', [
      pattern(name),
      ...decorators,
      ...(filter ? [UseFilters({ catch: filter })] : []),
      Idempotent({ required: true, process: 'paid', retryAfter: 50, ...options }),
    ]);
    const topic = await openTopic(url, name);
    afterTest(() => topic.close());
    const store = new MemoryStore();
    const root = rootModule({ controllers: [Events, ...siblings], module: { store, ...module } });
    const app = await NestFactory.createMicroservice(root, {
      ...kafkaTransport(url, name),
      logger,
    });
    afterTest(() => app.close());
    await app.listen();
    return {
      ...observe(app.get(IdempotencyService)),
      app,
      runs,
      topic,
      send: (value, key?, headers = {}) =>
        topic.send({ value, headers: { ...(key && { 'Idempotency-Key': key }), ...headers } }),
      drained: () => until('the commits', async () => (await topic.countLeft()) === 0),
      startOutage: () => jest.spyOn(store, 'claim').mockImplementation(down),
    };
  }

  const BINARY = ['01f8', '01f9', '01f8'];
  const recordOf = (context) => context.switchToRpc().getContext().getMessage();

  it.each([
    ['the default header', undefined, (id) => ({ headers: { 'Idempotency-Key': id } })],
    [
      'a selected header',
      (_, context) => recordOf(context).headers.id,
      (id) => ({ headers: { id } }),
    ],
    ["the record's key", (_, context) => recordOf(context).key, (key) => ({ key })],
  ])('keeps binary ids in %s apart', async (_name, key, withId) => {
    const { topic, runs, drained } = await consume({ options: { key } });
    for (const value of BINARY) await topic.send({ value, ...withId(Buffer.from(value, 'hex')) });
    await drained();
    expect({ runs, warnings: logged('warn') }).toEqual({ runs: ['01f8', '01f9'], warnings: [] });
  });

  it('keeps its session while a duplicate waits for longer than the session timeout', async () => {
    const { app, service, send, seen, runs, drained } = await consume();
    const joins = jest.fn();
    const [, consumer] = app.unwrap<[unknown, Consumer]>();
    consumer.on(consumer.events.GROUP_JOIN, joins);
    const work = gate();
    const original = service.execute('a', work.pass, { process: 'paid' });
    await send('duplicate', 'a');
    await seen('contention');
    await sleep(kafkaTransport(url, name).options.consumer.sessionTimeout + 2000);
    work.open();
    await original;
    await send('next', 'b');
    await drained();
    expect({ runs, joins: joins.mock.calls }).toEqual({ runs: ['next'], joins: [] });
  }, 60_000);

  it('throws a KafkaRetriableException when it can hold no longer, which no filter can swallow', async () => {
    const caught: unknown[] = [];
    const filter = (error) => (caught.push(error), EMPTY);
    const app = await consume({ filter, module: { maxHoldTime: '200ms' } });
    const outage = app.startOutage();
    await app.send('event', 'a');
    await until('the refusal', () => caught.length > 0);
    outage.mockRestore();
    await app.drained();
    expect(app.runs).toEqual(['event']);
    expect(caught[0]).toBeInstanceOf(KafkaRetriableException);
    expect(caught[0]).toMatchObject({ code: 'IDEMPOTENCY_STORE_UNAVAILABLE' });
  });

  it('does not commit a held event whose timeout a filter has swallowed', async () => {
    let timeouts = 0;
    const intercept = (_context, next) => next.handle().pipe(timeout(200));
    const app = await consume({
      filter: () => (timeouts++, EMPTY),
      decorators: [UseInterceptors({ intercept })],
    });
    const outage = app.startOutage();
    await app.send('event', 'a');
    await until('a redelivery', () => timeouts >= 2);
    expect(await app.topic.countLeft()).toBe(1);
    outage.mockRestore();
    await app.drained();
    expect(app.runs).toEqual(['event']);
  });

  it('lets go of a held event when the app closes, and does not commit it', async () => {
    const { app, send, seen, startOutage, topic } = await consume();
    startOutage();
    await send('event', 'a');
    await seen('error');
    await app.close();
    expect(await topic.countLeft()).toBe(1);
  });

  it("shows a rejected event to the app's filter, until that has forwarded it", async () => {
    const caught: string[] = [];
    const filter = (error) => {
      const isFirst = caught.push(error.getError().code) === 1;
      return throwError(() => (isFirst ? new KafkaRetriableException('Not now.') : new Error()));
    };
    const { send, runs, drained } = await consume({ filter });
    await send('keyless');
    await send('next', 'b');
    await drained();
    expect({ runs, caught }).toEqual({
      runs: ['next'],
      caught: Array(2).fill('IDEMPOTENCY_KEY_REQUIRED'),
    });
    expect(logged('error')).toContainEqual(
      expect.stringContaining(`rejected a message (topic ${name}, partition 0, offset 0)`),
    );
  });

  it('does not drop the failure of another handler with an event that it rejects', async () => {
    let tries = 0;
    @Controller()
    class Audit {
      @EventPattern<string>(name) audit() {
        if (++tries === 1) throw new Error('down');
      }
    }
    const { send, runs, drained } = await consume({ siblings: [Audit] });
    await send('keyless');
    await drained();
    expect({ runs, tries }).toEqual({ runs: [], tries: 2 });
  });

  it('answers the requests of a @MessagePattern() handler, and moves past its events', async () => {
    const { send, runs, drained } = await consume({ pattern: MessagePattern });
    const asking = { kafka_correlationId: '1', kafka_replyTopic: `${name}.reply` };
    await send('keyless event');
    for (const key of ['a', 'a', undefined]) await send('request', key, asking);
    await drained();

    const replies: string[] = [];
    const client = new kafkajs.Kafka({ brokers: [url], logLevel: kafkajs.logLevel.NOTHING });
    const reader = client.consumer({ groupId: `${name}-reader`, maxWaitTimeInMs: 100 });
    afterTest(() => reader.disconnect());
    await reader.subscribe({ topics: [asking.kafka_replyTopic], fromBeginning: true });
    await reader.run({
      async eachMessage({ message: { value, headers } }) {
        const refusal = headers?.['kafka_nest-err']?.toString();
        if (refusal ?? value) replies.push(refusal ? JSON.parse(refusal).code : value!.toString());
      },
    });
    await until('three replies', () => replies.length === 3);
    expect({ runs, replies: replies.sort() }).toEqual({
      runs: ['request'],
      replies: ['IDEMPOTENCY_KEY_REQUIRED', 'run 1', 'run 1'],
    });
  });
});
