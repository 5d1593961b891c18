// The app of the overlap campaigns, on either release. Its handlers are seeded by the key.
import { randomUUID } from 'node:crypto';
import type { Server } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Get, Module, Post, Req, ServiceUnavailableException } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import type * as Library from 'nestjs-idempotency';
import { chance } from '../../support/random.js';
import type { AppSettings } from '../rig.js';
import { importFirstRelease } from './first-release.js';
import { openJournal } from './journal.js';
import { openGauge } from './memory-gauge.js';
import { without } from './safeguards.js';
import { isLarge, RELEASES } from './settings.js';
import { watchStalls } from './stalls.js';
import { witnessed } from './witness.js';
import type { Work } from './work.js';

const LARGE_PADDING = 6_000_000;
/** More than a full Redis still takes. */
const SOME_PADDING = 2000;

const settings = JSON.parse(process.env.SETTINGS!) as AppSettings;
const { seed, lease, storeTimeout, instance } = settings;
const release = RELEASES[instance];
const sabotage = release === 'current' ? settings.sabotage : undefined;
const note = openJournal(settings.ledger, instance);
const readMemory = openGauge();

const { CurrentAttempt, IdempotencyModule, Idempotent } = await (release === 'first'
  ? importFirstRelease<typeof Library>('lib/index')
  : import('nestjs-idempotency'));

async function loadWork(): Promise<Work> {
  const { store, storeUrls, providerUrl } = settings.overlap!;
  const url = storeUrls[instance];
  if (store === 'redis') return (await import('./redis.work.js')).redisWork(release, url, note);
  const { postgresWork } = await import('./postgres.work.js');
  return postgresWork(release, url, providerUrl!, sabotage === 'transaction');
}
const work = await loadWork();

async function handle(request, current: Library.Attempt) {
  const [operation, attempt] = [`${request.user.id}/${current.key}`, randomUUID()];
  const draw = (purpose: string) => chance(seed, operation, purpose);
  note({ type: 'start', operation, attempt, takeover: current.takeover });
  try {
    // A few outlast their lease, and survive only by renewing it.
    await sleep(draw('slow') < 0.004 ? lease * 1.5 : draw('before') * 20);
    if (draw(request.headers['x-try']) < 0.03) throw new ServiceUnavailableException();
    const size = isLarge(operation) ? LARGE_PADDING : draw('size') < 0.03 ? SOME_PADDING : 0;
    return await work.perform({ operation, attempt, release, padding: ' '.repeat(size) }, current);
  } finally {
    note({ type: 'end', operation, attempt });
  }
}

@Controller()
class Routes {
  @Post('retry')
  @Idempotent(work.options)
  retry(@Req() request, @CurrentAttempt() attempt: Library.Attempt) {
    return handle(request, attempt);
  }

  @Post('reject')
  @Idempotent({ onAbandoned: 'reject' })
  reject(@Req() request, @CurrentAttempt() attempt: Library.Attempt) {
    return handle(request, attempt);
  }

  @Post('probe')
  @Idempotent(work.options)
  probe() {}

  @Get('memory')
  memory() {
    return readMemory();
  }
}

const store = witnessed(await without(sabotage, work.store), note);

@Module({
  imports: [IdempotencyModule.forRoot({ store, lease, storeTimeout })],
  controllers: [Routes],
})
class Root {}

const adapter = new FastifyAdapter();
const app = await NestFactory.create(Root, adapter, { logger: false });
adapter.getInstance().addHook('onRequest', (request, _reply, done) => {
  Object.assign(request, { user: { id: request.headers['x-user'] } });
  done();
});
app.enableShutdownHooks();
const server: Server = await app.listen(process.env.PORT!, '127.0.0.1');
// Node closes only the connections that are idle when shutdown begins.
process.once('SIGTERM', () => setInterval(() => server.closeIdleConnections(), 100).unref());
watchStalls((from) => note({ type: 'stall', from }));
