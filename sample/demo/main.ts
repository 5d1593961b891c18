// Plays a client and a producer against app.ts, prints what they hear, and fails unless each effect happens once.
import { deepStrictEqual, rejects } from 'node:assert';
import { fork } from 'node:child_process';
import { on, once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ClientTCP } from '@nestjs/microservices';
import type { Report } from './app.js';

interface App {
  url: string;
  tcpPort: number;
  nextMessage(): Promise<string>;
  stop(): Promise<unknown>;
}

const folder = await mkdtemp(join(tmpdir(), 'idempotency-demo-'));
const effects: string[] = [];

const say = (who: string, what: string): void => console.log(`  ${who.padEnd(9)}${what}`);

async function start(mode: 'serve' | 'crash'): Promise<App> {
  const child = fork(new URL('app.js', import.meta.url), [folder, mode]);
  const exited = once(child, 'exit');
  child.on('message', ({ effect }: Report) => {
    if (!effect) return;
    effects.push(effect);
    say('handler', effect);
  });
  const next = async <Field extends keyof Report>(field: Field): Promise<Report[Field] & {}> => {
    for await (const [report] of on(child, 'message', { close: ['exit'] })) {
      const value = (report as Report)[field];
      if (value) return value;
    }
    throw new Error('The app has stopped.');
  };
  return {
    ...(await next('ready')),
    nextMessage: () => next('message'),
    stop: () => {
      if (mode === 'serve') child.disconnect();
      return exited;
    },
  };
}

/** Sends a request as a client should: again after each 409, with the same key. Resolves to the last status. */
async function post({ url }: App, path: string, key: string, item: string): Promise<number> {
  say('client', `POST ${path} for a ${item}, with Idempotency-Key: ${key}`);
  const headers = { 'Idempotency-Key': key, 'Content-Type': 'application/json' };
  for (let tries = 1; ; tries++) {
    const response = await fetch(url + path, {
      method: 'POST',
      headers,
      body: JSON.stringify({ item }),
    });
    const body = (await response.json()) as { code?: string; detail?: string };
    const { status } = response;
    const replayed = response.headers.has('Idempotency-Replayed') ? ', replayed' : '';
    if (status !== 409) {
      const text = body.code ? `${body.code}: ${body.detail}` : JSON.stringify(body);
      say('server', `${status} ${text}${replayed}`);
      return status;
    }
    if (tries === 1) say('server', `409 ${body.code}, until the dead process's lease has run out`);
    await sleep(Number(response.headers.get('Retry-After')) * 1000);
  }
}

async function postThroughCrash(path: string, key: string, item: string): Promise<number> {
  const doomed = await start('crash');
  await rejects(post(doomed, path, key, item));
  await doomed.stop();
  say('server', 'is killed before it answers, and starts again');
  const app = await start('serve');
  return post(app, path, key, item).finally(() => app.stop());
}

try {
  const app = await start('serve');
  console.log('\n1. A retry gets the first response, and the handler does not run');
  const statuses = [
    await post(app, '/orders', 'order-1', 'book'),
    await post(app, '/orders', 'order-1', 'book'),
  ];

  console.log('\n2. A duplicate message is skipped');
  const producer = new ClientTCP({ host: '127.0.0.1', port: app.tcpPort });
  for (let copy = 1; copy <= 2; copy++) {
    say('producer', 'sends order.paid, with eventId: event-1');
    producer.emit('order.paid', { eventId: 'event-1', item: 'book' });
    say('consumer', `has ${await app.nextMessage()} it`);
  }
  producer.close();
  await app.stop();

  console.log('\n3. After a crash, the client is told that the work may have happened');
  statuses.push(await postThroughCrash('/orders', 'order-2', 'lamp'));

  console.log('\n4. If the handler has steps, the retry finishes the work instead');
  statuses.push(await postThroughCrash('/payments', 'payment-1', 'desk'));

  deepStrictEqual(
    { statuses, effects },
    {
      statuses: [201, 201, 410, 201],
      effects: [
        'orders a book',
        'ships a book',
        'orders a lamp',
        'charges for a desk',
        'sends the receipt',
      ],
    },
  );
  console.log('\nEach effect happened once. The app is in sample/demo/app.ts.');
} finally {
  await rm(folder, { recursive: true });
}
