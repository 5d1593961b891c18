// The app that the demo starts, kills and starts again. It tells the demo what it does through IPC.
import { randomUUID } from 'node:crypto';
import { readFile, rm, writeFile } from 'node:fs/promises';
import type { AddressInfo, Server } from 'node:net';
import { join } from 'node:path';
import { Body, Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { EventPattern, Payload, Transport, type TcpOptions } from '@nestjs/microservices';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import { IdempotencyModule, IdempotencyService, keyValueStore } from 'nestjs-idempotency';

export interface Report {
  ready?: { url: string; tcpPort: number };
  effect?: string;
  message?: 'handled' | 'skipped';
}

const [folder = '', mode] = process.argv.slice(2);

const report = (news: Report): Promise<unknown> =>
  new Promise((sent) => process.send?.(news, sent));

/** Stands for a row, an email or a charge. */
async function doWork(effect: string): Promise<string> {
  await report({ effect });
  return randomUUID().slice(0, 8);
}

function maybeCrash(): void {
  if (mode === 'crash') process.kill(process.pid, 'SIGKILL');
}

@Controller()
class ShopController {
  @Post('orders')
  @Idempotent()
  async order(@Body('item') item: string): Promise<object> {
    const id = await doWork(`orders a ${item}`);
    maybeCrash();
    return { id, item };
  }

  @Post('payments')
  @Idempotent()
  async pay(@Body('item') item: string, @CurrentAttempt() attempt: Attempt): Promise<object> {
    const charge = await attempt.step('charge', () => doWork(`charges for a ${item}`));
    maybeCrash();
    await attempt.step('receipt', () => doWork('sends the receipt'));
    return { charge, item };
  }

  @EventPattern<string>('order.paid')
  @Idempotent({ key: 'eventId', process: 'ship' })
  async ship(@Payload() { item }: { item: string }): Promise<void> {
    await doWork(`ships a ${item}`);
  }
}

// Files outlive a crash, and need no server. A real app uses its database.
const pathOf = (key: string): string => join(folder, encodeURIComponent(key));
const store = keyValueStore({
  get: (key) =>
    readFile(pathOf(key), 'utf8').catch((error: NodeJS.ErrnoException) => {
      if (error.code !== 'ENOENT') throw error;
    }),
  set: (key, value) => writeFile(pathOf(key), value),
  delete: (key) => rm(pathOf(key), { force: true }),
});

@Module({
  imports: [IdempotencyModule.forRoot({ store, lease: '3s' })],
  controllers: [ShopController],
})
class AppModule {}

const app = await NestFactory.create(AppModule, { logger: ['error'] });
const consumer = app.connectMicroservice<TcpOptions>({
  transport: Transport.TCP,
  options: { host: '127.0.0.1', port: 0 },
});
await app.listen(0, '127.0.0.1');
await app.startAllMicroservices();

app.get(IdempotencyService).events$.subscribe(({ source, type }) => {
  if (source !== 'message') return;
  if (type === 'complete') void report({ message: 'handled' });
  if (type === 'hit') void report({ message: 'skipped' });
});
process.once('disconnect', () => void app.close());

const { port: tcpPort } = consumer.unwrap<Server>().address() as AddressInfo;
await report({ ready: { url: await app.getUrl(), tcpPort } });
