// The app of the Redis campaigns. Its handlers are seeded by the key, and it writes what it does to a ledger file.
import { randomUUID } from 'node:crypto';
import { openSync, writeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Module, Post, Req, ServiceUnavailableException } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import {
  CurrentAttempt,
  IdempotencyModule,
  Idempotent,
  type Attempt,
  type IdempotencyStore,
} from 'nestjs-idempotency';
import { RedisStore } from 'nestjs-idempotency/redis';
import { chance } from '../support/random.js';
import { now, type LedgerLine } from './history.js';
import type { AppSettings } from './rig.js';
import { sabotaged } from './sabotage.js';

const settings = JSON.parse(process.env.SETTINGS!) as AppSettings;
const { seed, lease, instance } = settings;
const ledger = openSync(settings.ledger, 'a');
const note = (line: Omit<LedgerLine, 'at'>) =>
  writeSync(ledger, `${JSON.stringify({ ...line, at: now() })}\n`);
const ignore = () => undefined;

function createStore(): IdempotencyStore {
  const client = new Redis({
    ...settings.redis,
    retryStrategy: () => 50,
    sentinelRetryStrategy: () => 50,
  }).on('error', ignore);
  return sabotaged(
    new RedisStore(client, { waitForReplicas: settings.waitForReplicas, replicaTimeout: 200 }),
    settings.sabotage,
  );
}

/** Notes each completion that the store has acknowledged. */
function witnessed(store: IdempotencyStore): IdempotencyStore {
  const complete = store.complete.bind(store);
  store.complete = async (key, claim, record) => {
    const isRecorded = await complete(key, claim, record);
    const operation = /"operation":"(.+?)"/.exec(record.toString('latin1'))?.[1];
    if (isRecorded && operation) note({ type: 'recorded', operation });
    return isRecorded;
  };
  return store;
}

async function work(request, { key, takeover }: Attempt) {
  const [operation, attempt] = [`${request.user.id}/${key}`, randomUUID()];
  note({ type: 'start', operation, attempt, takeover, instance, arrivedAt: request.arrivedAt });
  try {
    // A few outlast their lease, and survive only by renewing it.
    await sleep(
      chance(seed, operation, 'slow') < 0.004
        ? lease * 1.5
        : chance(seed, operation, 'before') * 20,
    );
    if (chance(seed, operation, request.headers['x-try']) < 0.03) {
      throw new ServiceUnavailableException();
    }
    note({ type: 'effect', operation, attempt });
    await sleep(chance(seed, operation, 'after') * 10);
    return { operation, attempt };
  } finally {
    note({ type: 'end', operation, attempt });
  }
}

@Controller()
class Routes {
  @Post('retry')
  @Idempotent()
  retry(@Req() request, @CurrentAttempt() attempt: Attempt) {
    return work(request, attempt);
  }

  @Post('reject')
  @Idempotent({ onAbandoned: 'reject' })
  reject(@Req() request, @CurrentAttempt() attempt: Attempt) {
    return work(request, attempt);
  }

  @Post('probe')
  @Idempotent()
  probe() {}
}

@Module({
  imports: [
    IdempotencyModule.forRoot({
      store: witnessed(createStore()),
      lease,
      storeTimeout: settings.storeTimeout,
    }),
  ],
  controllers: [Routes],
})
class Root {}

const app = await NestFactory.create(Root, { logger: false });
app.use((request, _response, next) => {
  Object.assign(request, { user: { id: request.headers['x-user'] }, arrivedAt: now() });
  next();
});
await app.listen(process.env.PORT!, '127.0.0.1');
