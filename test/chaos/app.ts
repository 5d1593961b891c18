// The app of every workload. Its handlers are seeded by the key.
import { randomUUID } from 'node:crypto';
import type { Server } from 'node:http';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Get, Module, Post, Req } from '@nestjs/common';
import { ServiceUnavailableException, StreamableFile } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { CurrentAttempt, IdempotencyModule, IdempotencyService } from 'nestjs-idempotency';
import { Idempotent, type Attempt } from 'nestjs-idempotency';
import { chance } from '../support/random.js';
import { isKind, STORE_TIMEOUT, type Result } from './history.js';
import { openJournal, watchStalls, watchStore } from './journal.js';
import { measureMemory } from './memory.js';
import { SELF_CHECKS } from './self-checks.js';
import { WORKLOADS, type AppSettings } from './workloads.js';

const LARGE_PADDING = 6_000_000;
/** More than a full Redis still takes. */
const SOME_PADDING = 2000;
const CHUNK = 64 * 1024;
/** The others run on Fastify. */
const EXPRESS_INSTANCE = 1;

const settings = JSON.parse(process.env.SETTINGS!) as AppSettings;
const { seed, instance, without } = settings;
const { lease, client, hasDefaults } = WORKLOADS[settings.workload];
const { store, pay, transaction, maxRunTime } = await (await client()).connect(settings);
const transactional = pay !== undefined && without !== 'transaction';
const note = openJournal(settings.journal, instance);
if (without) SELF_CHECKS[without].sabotage?.(store);
watchStore(store, note);

async function handle(request, current?: Attempt) {
  const operation = `${request.user.id}/${request.headers['idempotency-key']}`;
  const attempt = randomUUID();
  const draw = (purpose: string) => chance(seed, operation, purpose);
  const isLarge = isKind('large', operation);
  const size = isLarge ? LARGE_PADDING : draw('size') < 0.03 ? SOME_PADDING : 0;
  const result: Result = { operation, attempt, padding: ' '.repeat(size) };

  note({ type: 'start', operation, attempt, takeover: current?.takeover });
  try {
    await sleep(isKind('slow', operation) ? lease * 1.5 : draw('before') * 20);
    if (draw(request.headers['x-try']) < 0.03) throw new ServiceUnavailableException();
    if (pay) result.receipt = { ...(await takePayment(operation, current!)) };
    else note({ type: 'effect', operation, attempt });
    // A few linger, so that faults land between the effect and its record.
    await sleep(draw('lingers') < 0.02 ? 500 : draw('after') * 10);
    if (pay || !isLarge) return result;
    return new StreamableFile(Readable.from(split(Buffer.from(JSON.stringify(result)))));
  } finally {
    note({ type: 'end', operation, attempt });
  }
}

function takePayment(reference: string, attempt: Attempt): Promise<object> {
  const payment = { reference, amount: 100 };
  if (transactional) return pay(payment, attempt);
  // A call that is not enabled gets an ordinary transaction, which holds no record.
  const [step, deriveKey] = [attempt.step.bind(attempt), attempt.deriveKey.bind(attempt)];
  return app
    .get(IdempotencyService)
    .execute(reference, ({ tx }) => pay!(payment, { ...attempt, tx, step, deriveKey }), {
      process: 'default',
      enabled: false,
      transactional: true,
    });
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

  @Get('memory')
  memory() {
    return measureMemory();
  }
}

const options = hasDefaults ? { store } : { store, lease, maxRunTime, storeTimeout: STORE_TIMEOUT };

@Module({
  imports: [IdempotencyModule.forRoot({ ...options, transactions: transaction && { run } })],
  controllers: [Routes],
})
class Root {}

const app = await (instance === EXPRESS_INSTANCE
  ? NestFactory.create(Root, { logger: false })
  : NestFactory.create(Root, new FastifyAdapter(), { logger: false }));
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
