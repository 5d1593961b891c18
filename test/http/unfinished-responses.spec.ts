import { once } from 'node:events';
import { connect } from 'node:net';
import { PassThrough, Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { expect, it } from '@jest/globals';
import { StreamableFile, UseInterceptors } from '@nestjs/common';
import { concatMap } from 'rxjs';
import { ADAPTERS, expectRefusal, hijacked, startRoute } from '../support/apps.js';
import { useLedger } from '../support/ledger.js';
import { LOOPBACK, until } from '../support/servers/process.js';
import { eachServerInMemory, eachStack } from '../support/stacks.js';
import { afterTest, describeWith, gate } from '../support/tools.js';

const CHUNK = Buffer.alloc(64 * 1024, 'x');
/** More than the kernel buffers for a client that does not read. */
const LARGE = 400 * CHUNK.length;
const own = { ownsResponse: true };
const shortRun = { lease: 300, maxRunTime: 300 };
/** So long that no timer which follows the lease can make a test pass. */
const longLease = { lease: '10m' } as const;

function bytes(size) {
  const chunks = Array.from({ length: size / CHUNK.length }, () => CHUNK);
  return Readable.from(chunks, { objectMode: false });
}

function unending() {
  const stream = new PassThrough();
  stream.write('half');
  return stream;
}

function dripping() {
  const stream = unending();
  const timer = setInterval(() => stream.write('.'), 20);
  afterTest(() => clearInterval(timer));
  return stream;
}

const SENDERS: [string, (source: Readable, given) => unknown, object][] = [
  ['a file', (source) => new StreamableFile(source), {}],
  ['a pipe', (source, given) => void source.pipe(hijacked(given)), own],
  ['an awaited pipeline', (source, given) => pipeline(source, hijacked(given)), own],
];

/** Retries for as long as the key is in use, and gives the head of the next answer. */
async function retryUntilDecided(app) {
  return until('the key to be decided', async () => {
    const response = await app.open();
    return response.statusCode === 409 ? void response.resume() : response;
  });
}

async function expectDone(app, runs = 1) {
  const { statusCode: status } = await retryUntilDecided(app);
  expect({ status, runs: app.runs }).toEqual({ status: 410, runs });
  expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
}

/** Sends these keys' requests on one connection, without waiting for an answer. */
function pipelined(port, keys: string[]) {
  const socket = connect(port, LOOPBACK).on('error', () => undefined);
  afterTest(() => socket.destroy());
  const head = 'POST /things HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n';
  socket.write(keys.map((key) => `${head}Idempotency-Key: ${key}\r\n\r\n`).join(''));
  return socket;
}

eachServerInMemory(({ route }) => {
  it.each(SENDERS)(
    'marks %s that is too large as done while its reader stalls, and still delivers it',
    async (_name, send, spec) => {
      const app = await route((given) => send(bytes(LARGE), given), {
        ...spec,
        options: longLease,
      });
      const stalled = await app.open();
      await expectDone(app);
      expect((await buffer(stalled)).length).toBe(LARGE);
      await expectDone(app);
    },
  );

  it('marks a file as done once its declared length is too large', async () => {
    const app = await route(() => new StreamableFile(unending(), { length: LARGE }), {
      options: longLease,
    });
    await app.open();
    await expectDone(app);
  });

  it.each(SENDERS)('replays %s that fits, while its reader stalls', async (_name, send, spec) => {
    const app = await route((given) => send(bytes(LARGE), given), {
      ...spec,
      options: { ...longLease, maxResponseSize: LARGE },
    });
    const stalled = await app.open();
    await app.seen('complete');
    const retry = await app.send();
    expect({
      replayed: retry.replayed && retry.bytes.length,
      delivered: (await buffer(stalled)).length,
      runs: app.runs,
    }).toEqual({ replayed: LARGE, delivered: LARGE, runs: 1 });
  });

  it.each(SENDERS)('never reruns %s that falls silent', async (_name, send, spec) => {
    const source = unending();
    const app = await route((given) => send(source, given), { ...spec, options: shortRun });
    const first = await app.open();
    await expectDone(app);

    source.end(' and the rest');
    const delivered = (await buffer(first)).toString();
    expect({ delivered, replayed: (await app.send()).text, runs: app.runs }).toEqual({
      delivered: 'half and the rest',
      replayed: 'half and the rest',
      runs: 1,
    });
  });

  it.each(SENDERS)('knows the outcome of %s that drips for ever', async (_name, send, spec) => {
    const app = await route((given) => send(dripping(), given), {
      ...spec,
      options: { ...shortRun, onAbandoned: 'reject' },
    });
    await app.open();
    await expectDone(app);
  });

  it('marks a silent file as done after one lease, long before maxRunTime', async () => {
    const app = await route(() => new StreamableFile(unending()), { options: { lease: 300 } });
    await app.open();
    await expectDone(app);
  });

  it('does not take an unfinished failure for a success', async () => {
    const app = await route(
      (given) => void hijacked(given).writeHead(500).write('half of an error'),
      { ...own, options: shortRun },
    );
    await app.open();
    const { statusCode: status } = await retryUntilDecided(app);
    expect({ status, runs: app.runs }).toEqual({ status: 500, runs: 2 });
  });

  /** The request with the usual key waits behind another, and their connection closes. */
  async function closeWhileQueued(respond, spec) {
    const [ahead, queued] = [gate(), gate()];
    const app = await route(
      (given) =>
        given.req.headers['idempotency-key'] === 'ahead'
          ? ahead.pass()
          : (setImmediate(queued.pass), respond(given)),
      spec,
    );
    const socket = pipelined(app.port, ['ahead', 'key-1']);
    await Promise.all([ahead.reached, queued.reached]);
    await once(socket.resetAndDestroy(), 'close');
    return app;
  }

  it.each(SENDERS)(
    'never reruns %s that was pipelined when its connection closed',
    async (_name, send, spec) => {
      const respond = (given) => send(bytes(LARGE), given);
      await expectDone(await closeWhileQueued(respond, { ...spec, options: shortRun }), 2);
    },
  );

  it('takes the close of a pipelined connection for a hang-up', async () => {
    const spec = { ...own, options: { lease: 300 } };
    await expectDone(await closeWhileQueued(() => undefined, spec), 2);
  });

  it('adds one listener to a connection, however many requests wait on it', async () => {
    const work = gate();
    const listeners: number[] = [];
    const app = await route(({ raw }) => {
      listeners.push(raw.req.socket.listenerCount('close'));
      return work.pass();
    });
    pipelined(app.port, [...'abcdefghijklmnopqrst']);
    await until('every handler', () => app.runs === 20);
    expect(Math.max(...listeners) - Math.min(...listeners)).toBeLessThanOrEqual(1);
  });
});

eachStack(({ route }) => {
  it('never reruns a handler whose result an interceptor holds up', async () => {
    const held = gate();
    const intercept = (_context, next) =>
      next.handle().pipe(concatMap((value) => held.pass().then(() => value)));
    const app = await route(() => 'real', {
      decorators: [UseInterceptors({ intercept })],
      options: { lease: 600, maxRunTime: 600 },
    });
    const first = app.send();
    await app.seen('complete');
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    held.open();
    const texts = [(await first).text, (await app.send()).text];
    expect({ texts, runs: app.runs }).toEqual({ texts: ['real', 'real'], runs: 1 });
  });
});

describeWith(['postgres'], 'a handler that streams inside its transaction', () => {
  const { newStore, write, rows } = useLedger();

  it.each(ADAPTERS)('is not marked as done before it commits, on %s', async (adapter) => {
    const work = gate();
    const app = await startRoute(
      adapter,
      async (given) => {
        await write(given.attempt.tx);
        hijacked(given).writeHead(200, { 'content-length': LARGE }).write('half');
        await work.pass();
      },
      { passthrough: true, options: { transactional: true }, module: { store: await newStore() } },
    );
    await app.open();
    for (let trip = 0; trip < 5; trip++) expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    expect(await rows()).toBe(0);
  });
});
