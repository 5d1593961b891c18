// Follow-ups at the entry points that need other packages. The rules are in test/transactions/follow-ups.
import { credentials, loadPackageDefinition, Metadata, status } from '@grpc/grpc-js';
import { loadSync } from '@grpc/proto-loader';
import { beforeAll, expect, it } from '@jest/globals';
import { BullModule, getQueueToken, InjectQueue, Processor, WorkerHost } from '@nestjs/bullmq';
import { Controller, Injectable } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, EventPattern, GrpcMethod, Transport } from '@nestjs/microservices';
import type { Queue } from 'bullmq';
import {
  CurrentAttempt,
  FollowUp,
  IdempotencyService,
  Idempotent,
  type FollowUpCall,
} from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { rootModule, startContext } from '../../support/apps.js';
import { freePort, LOOPBACK, until } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { collect, Shop, SOLD, useShop } from '../../support/shop.js';
import { afterTest, describeWith, down, failureOf, logger } from '../../support/tools.js';
import { MUTATION, startMutation } from '../graphql/mutation.js';

const HOUR = 3_600_000;
const options = { transactional: true };

describeWith(['postgres', 'redis-server'], 'follow-ups', () => {
  const { newStore, skipWaiting, write, rows } = useShop();

  /** A checkout whose runs throw, if their number is among `failing`. */
  async function openShop(...failing: number[]) {
    const [store, shop] = [await newStore(), new Shop()];
    const opened = {
      shop,
      module: { store },
      runs: 0,
      async checkout(attempt) {
        const run = ++opened.runs;
        await shop.chargeIn(attempt);
        await write(attempt.tx);
        await attempt.afterCommit('paid');
        return failing.includes(run) ? down() : { run };
      },
      async books(service) {
        await service.runFollowUps();
        await skipWaiting(store);
        await service.runFollowUps();
        return { orders: await rows(), taken: shop.taken, events: shop.paid.length };
      },
    };
    return opened;
  }

  async function serve(Handlers, transport, { module, shop }) {
    const root = rootModule({ controllers: [Handlers], module });
    const app = await NestFactory.createMicroservice(root, { ...transport, logger });
    afterTest(() => app.close());
    shop.register(app.get(IdempotencyService));
    await app.listen();
    return app.get(IdempotencyService);
  }

  it('work on a mutation, and refuse its late retry', async () => {
    const opened = await openShop(1, 3);
    const { module, shop } = opened;
    const app = await startMutation(({ attempt }) => opened.checkout(attempt), { options, module });
    shop.register(app.service);
    await failureOf(app.call());
    const answers = [await app.call(), await app.call()];
    await failureOf(app.call({ id: 'left' }));
    expect({
      answers,
      books: await opened.books(app.service),
      late: (await failureOf(app.call({ id: 'left' }))).code,
      runs: opened.runs,
    }).toEqual({
      answers: [{ run: 2 }, { run: 2 }],
      books: SOLD,
      late: 'IDEMPOTENCY_UNDONE',
      runs: 3,
    });
  });

  it('work on a mutation with no key', async () => {
    const opened = await openShop(1);
    const app = await startMutation(({ attempt }) => opened.checkout(attempt), {
      options: { ...options, required: false },
      module: opened.module,
    });
    opened.shop.register(app.service);
    const send = async () =>
      (await app.send({ path: '/graphql', body: { query: MUTATION }, key: null })).json.data;
    expect({
      answers: [await send(), await send()],
      books: await opened.books(app.service),
      charges: opened.shop.charges.size,
    }).toEqual({ answers: [{ create: null }, { create: { run: 2 } }], books: SOLD, charges: 2 });
  });

  it.each([false, true])('work on an event with no key, with required: %s', async (required) => {
    const opened = await openShop(1);
    @Controller()
    class Events {
      @EventPattern<string>('ordered')
      @Idempotent({ ...options, process: 'pay', required })
      onOrdered(@CurrentAttempt() attempt) {
        return opened.checkout(attempt);
      }
    }
    const transport = {
      transport: Transport.TCP,
      options: { host: LOOPBACK, port: await freePort() },
    } as const;
    const service = await serve(Events, transport, opened);
    const client = ClientProxyFactory.create(transport);
    afterTest(() => client.close());
    client.emit('ordered', {});
    // Nobody can retry it, so it does not wait for `undoAfter`.
    await until('the refund', () => opened.shop.refunds.length, 5000);
    client.emit('ordered', {});
    await until('the event', () => opened.shop.paid.length, 5000);
    expect({ books: await opened.books(service), runs: opened.runs }).toEqual({
      books: SOLD,
      runs: 2,
    });
  });

  it('answer a late gRPC call with FAILED_PRECONDITION', async () => {
    const opened = await openShop(1, 3);
    @Controller()
    class Payments {
      @GrpcMethod()
      @Idempotent({ ...options, process: 'pay' })
      pay(@CurrentAttempt() attempt) {
        return opened.checkout(attempt);
      }
    }
    const protoPath = 'test/ecosystem/brokers/payments.proto';
    const url = `${LOOPBACK}:${await freePort()}`;
    const transport = { transport: Transport.GRPC, options: { package: 'test', protoPath, url } };
    const service = await serve(Payments, transport, opened);
    const Client = loadPackageDefinition(loadSync(protoPath)).test['Payments'];
    const client = new Client(url, credentials.createInsecure(), { 'grpc.enable_http_proxy': 0 });
    afterTest(() => client.close());
    const pay = (key: string) => {
      const metadata = new Metadata();
      metadata.set('idempotency-key', key);
      return new Promise((resolve) =>
        client.pay({}, metadata, (error) => resolve(status[error?.code ?? status.OK])),
      );
    };
    expect({
      statuses: [await pay('retried'), await pay('retried'), await pay('left')],
      books: await opened.books(service),
      late: await pay('left'),
      runs: opened.runs,
    }).toEqual({
      statuses: ['UNKNOWN', 'OK', 'UNKNOWN'],
      books: SOLD,
      late: 'FAILED_PRECONDITION',
      runs: 3,
    });
  });

  let port: number;
  beforeAll(async () => void ({ port } = await startRedis()));

  async function startWithQueue(name: string, module, providers) {
    const started = await startContext({
      module,
      imports: [
        BullModule.forRoot({ connection: { host: LOOPBACK, port } }),
        BullModule.registerQueue({ name }),
      ],
      providers,
    });
    return { ...started, queue: started.app.get<Queue>(getQueueToken(name)) };
  }

  it('give a job nearly all of its ttl to be retried, and fail a late one for good', async () => {
    const opened = await openShop(1, 3);
    @Processor('orders')
    class Orders extends WorkerHost {
      @IdempotentJob({ ...options, key: 'data.id', process: 'pay', ttl: '48h' })
      process(_job, _token?, @CurrentAttempt() attempt?): Promise<unknown> {
        return opened.checkout(attempt);
      }
    }
    const { service, queue } = await startWithQueue('orders', opened.module, [Orders]);
    opened.shop.register(service);
    const finish = async (id: string, attempts: number) => {
      const job = await queue.add('pay', { id }, { attempts });
      await until('the job', async () => (await job.isCompleted()) || job.isFailed());
      return (await queue.getJob(job.id!))!;
    };
    await finish('retried', 2);
    await finish('left', 1);
    await service.runFollowUps();
    const waiting = await collect(service.listFollowUps());
    const books = await opened.books(service);
    const late = await finish('left', 3);
    expect({
      hours: waiting.map(({ dueAt }) => Math.round((dueAt.getTime() - Date.now()) / HOUR)),
      books,
      late: [await late.getState(), late.attemptsMade, late.failedReason],
      runs: opened.runs,
    }).toEqual({
      hours: [47],
      books: SOLD,
      late: ['failed', 1, expect.stringContaining('undone')],
      runs: 3,
    });
  });

  it('hand work over to a queue once, though the answer of the first try is lost', async () => {
    const shipped: unknown[] = [];
    let tries = 0;
    @Injectable()
    class Relay {
      constructor(@InjectQueue('shipping') private readonly queue: Queue) {}

      @FollowUp('ship')
      async ship({ data, key }: FollowUpCall<{ id: number }>) {
        await this.queue.add('ship', data, { jobId: key });
        if (++tries === 1) await down();
      }
    }
    @Processor('shipping')
    class Shipping extends WorkerHost {
      async process({ data }) {
        shipped.push({ ...data, orders: await rows() });
      }
    }
    const opened = await openShop();
    const { service, queue } = await startWithQueue('shipping', opened.module, [Relay, Shipping]);
    const order = (id: number, last?: () => unknown) =>
      service.execute(
        `order-${id}`,
        (attempt) => write(attempt.tx).then(() => attempt.afterCommit('ship', { id }).then(last)),
        { ...options, process: 'order' },
      );
    await failureOf(order(1, down));
    await order(2);
    await opened.books(service);
    await until('the job', () => queue.getCompletedCount());
    expect({ tries, shipped, left: await queue.getJobCountByTypes('waiting', 'active') }).toEqual({
      tries: 2,
      shipped: [{ id: 2, orders: 1 }],
      left: 0,
    });
  });
});
