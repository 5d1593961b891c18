// The app of every workload. Its handlers are seeded by the key.
import { randomUUID } from 'node:crypto';
import type { Server } from 'node:http';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Get, HttpException, Module, Post, Req } from '@nestjs/common';
import { ServiceUnavailableException, StreamableFile } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { CurrentAttempt, IdempotencyModule, IdempotencyService } from 'nestjs-idempotency';
import { Idempotent, type Attempt, type FollowUpCall } from 'nestjs-idempotency';
import type { FulfilmentQueue } from '../../sample/payments/fulfilment-queue.js';
import { PaymentProvider } from '../../sample/payments/payment-provider.js';
import { chance } from '../support/random.js';
import { isKind, STORE_TIMEOUT, type Result } from './history.js';
import { openJournal, watchStalls, watchStore } from './journal.js';
import { measureMemory } from './memory.js';
import { SELF_CHECKS } from './self-checks.js';
import { STOCK } from './shop.js';
import { WORKLOADS, type AppSettings } from './workloads.js';

const LARGE_PADDING = 6_000_000;
/** More than a full Redis still takes. */
const SOME_PADDING = 2000;
const CHUNK = 64 * 1024;
/** The others run on Fastify. */
const EXPRESS_INSTANCE = 1;

const settings = JSON.parse(process.env.SETTINGS!) as AppSettings;
const { seed, instance, without } = settings;
const { lease, undoAfter, client, hasDefaults } = WORKLOADS[settings.workload];
const { store, openShop, transaction, maxRunTime } = await (await client()).connect(settings);
const transactional = openShop !== undefined && without !== 'transaction';
const note = openJournal(settings.journal, instance);
if (without) SELF_CHECKS[without].sabotage?.(store);
watchStore(store, note);

const provider = new PaymentProvider(settings.providerUrl);
/** Its queue is the journal, where `stepKey` says whose event it is. */
function shopFor(stepKey = '') {
  const add: FulfilmentQueue['add'] = async (_name, { orderId }, { jobId }) =>
    note({ type: 'event', stepKey, key: jobId, orderId });
  return openShop!(provider, { add } as FulfilmentQueue);
}

async function handle(request, current?: Attempt) {
  const operation = `${request.user.id}/${request.headers['idempotency-key']}`;
  const attempt = randomUUID();
  const draw = (purpose: string) => chance(seed, operation, purpose);
  const isLarge = isKind('large', operation);
  const size = isLarge ? LARGE_PADDING : draw('size') < 0.03 ? SOME_PADDING : 0;
  const result: Result = { operation, attempt, padding: ' '.repeat(size) };
  const stepKeys = openShop && ['charge', 'paid'].map((name) => current!.deriveKey(name));
  let threw: number | undefined;

  note({ type: 'start', operation, attempt, takeover: current?.takeover, stepKeys });
  try {
    await sleep(isKind('slow', operation) ? lease * 1.5 : draw('before') * 20);
    if (draw(request.headers['x-try']) < 0.03) throw new ServiceUnavailableException();
    if (openShop) result.receipt = { ...(await checkOut(operation, current!)) };
    else note({ type: 'effect', operation, attempt });
    // A few linger, so that faults land between the effect and its record.
    await sleep(draw('lingers') < 0.02 ? 500 : draw('after') * 10);
    if (openShop && draw(`after ${request.headers['x-try']}`) < 0.1) {
      throw new ServiceUnavailableException();
    }
    if (openShop || !isLarge) return result;
    return new StreamableFile(Readable.from(split(Buffer.from(JSON.stringify(result)))));
  } catch (error) {
    if (error instanceof HttpException) threw = error.getStatus();
    throw error;
  } finally {
    note({ type: 'end', operation, attempt, threw });
  }
}

function checkOut(customer: string, attempt: Attempt): Promise<object> {
  const { item } = STOCK[Math.floor(chance(seed, customer, 'item') * STOCK.length)];
  const run = (given: Attempt) =>
    shopFor().checkout({ customer, item, amount: 100 }, given as Attempt<never>);
  if (!without || !['undo', 'afterCommit', 'transaction'].includes(without)) return run(attempt);
  if (transactional) return run(weaken(attempt, attempt.tx));
  // A call that is not enabled gets an ordinary transaction, which holds no record.
  const options = { process: 'default', enabled: false, transactional: true };
  return service.execute(customer, ({ tx }) => run(weaken(attempt, tx)), options);
}

/** For a self-check. Follow-ups need the key's transaction, so without that there are none. */
function weaken(attempt: Attempt, tx: unknown): Attempt {
  const stepKey = attempt.deriveKey('paid');
  const publishInStep = (_name, data) => {
    const call = { data, stepKey, key: stepKey, tenant: undefined };
    return attempt.step('publish', () => shopFor(stepKey).publish(call), { transactional: false });
  };
  return {
    ...attempt,
    tx,
    deriveKey: (name) => attempt.deriveKey(name),
    step: (name, work, options) =>
      attempt.step(
        name,
        work,
        without === 'afterCommit' ? options : { ...options, undo: undefined },
      ),
    afterCommit:
      without === 'undo' ? (name, data) => attempt.afterCommit(name, data) : publishInStep,
  };
}

/** One in ten throws, before its effect or after it, and a few outlast their lease. */
async function followUp(method: 'refund' | 'publish', call: FollowUpCall<never>): Promise<void> {
  const facts = { stepKey: call.stepKey, key: call.key, run: randomUUID() };
  const draw = (purpose: string) => chance(facts.run, purpose);
  note({ type: 'follow-up start', ...facts });
  try {
    await sleep(!hasDefaults && draw('slow') < 0.01 ? lease * 1.5 : draw('before') * 20);
    if (draw('throws') < 0.05) throw new Error('Before the effect.');
    await shopFor(call.stepKey)[method](call);
    if (draw('throws') < 0.1) throw new Error('After the effect.');
  } finally {
    note({ type: 'follow-up end', ...facts });
  }
}

function* split(bytes: Buffer): Generator<Buffer> {
  for (let start = 0; start < bytes.length; start += CHUNK) {
    yield bytes.subarray(start, start + CHUNK);
  }
}

/** The app's own transaction, with a pause on each side of the commit for the faults to land in. */
function run<T>(work: (tx: unknown) => Promise<T>): Promise<T> {
  const pause = () => sleep(Math.random() * 40);
  return transaction!((tx) => work(tx).finally(pause)).finally(pause);
}

@Controller()
class Routes {
  @Post('retry')
  @Idempotent({ transactional })
  retry(@Req() request, @CurrentAttempt() attempt: Attempt) {
    return handle(request, attempt);
  }

  /** It does not take its attempt, so `onAbandoned` is 'reject'. */
  @Post('reject')
  @Idempotent()
  reject(@Req() request) {
    return handle(request);
  }

  @Post('probe')
  @Idempotent({ transactional })
  probe() {}

  @Get('follow-ups')
  async countFollowUps() {
    let count = 0;
    for await (const { state } of service.listFollowUps()) if (state !== 'held') count++;
    return count;
  }

  @Get('memory')
  memory() {
    return measureMemory();
  }
}

const options = hasDefaults ? { store } : { store, lease, maxRunTime, storeTimeout: STORE_TIMEOUT };

@Module({
  imports: [
    IdempotencyModule.forRoot({ ...options, undoAfter, transactions: transaction && { run } }),
  ],
  controllers: [Routes],
})
class Root {}

const app = await (instance === EXPRESS_INSTANCE
  ? NestFactory.create(Root, { logger: false })
  : NestFactory.create(Root, new FastifyAdapter(), { logger: false }));
const service = app.get(IdempotencyService);
if (openShop) {
  service.followUp<never>('refund', (call) => followUp('refund', call));
  service.followUp<never>('paid', (call) => followUp('publish', call));
}
app.useGlobalGuards({
  canActivate(context) {
    const request = context.switchToHttp().getRequest();
    request.user = { id: request.headers['x-user'] };
    return true;
  },
});
app.enableShutdownHooks();
const server: Server = await app.listen(process.env.PORT!, '127.0.0.1');
// Node closes only the connections that are idle when shutdown begins.
process.once('SIGTERM', () => setInterval(() => server.closeIdleConnections(), 100).unref());
watchStalls((from) => note({ type: 'stall', from }));
