import { connect } from 'node:net';
import { PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { expect, it, jest } from '@jest/globals';
import { StreamableFile, UseInterceptors } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { MemoryStore } from 'nestjs-idempotency';
import { concatMap, finalize } from 'rxjs';
import { ADAPTERS, expectRefusal, hijacked, startRoute } from '../support/apps.js';
import { LOOPBACK, until } from '../support/servers/process.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { afterTest, gate, tampered } from '../support/tools.js';

/** No head has this. */
const LETTER = '~';
const CHUNK = Buffer.alloc(64 * 1024, LETTER);
/** More than the kernel buffers for a client that does not read. */
const LARGE = 400 * CHUNK.length;
const own = { ownsResponse: true };
const LEASE = 300;
const shortRun = { lease: LEASE, maxRunTime: LEASE };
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

async function sizeOf(response) {
  let size = 0;
  for await (const { length } of response) size += length;
  return size;
}

/** Sends these keys' requests on one connection, without waiting for an answer. */
function pipelined(port, keys: string[]) {
  const socket = connect(port, LOOPBACK).on('error', () => undefined);
  afterTest(() => socket.destroy());
  const requests = keys.map(
    (key) =>
      `POST /things HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\nIdempotency-Key: ${key}\r\n` +
      `Connection: ${key === keys.at(-1) ? 'close' : 'keep-alive'}\r\n\r\n`,
  );
  socket.write(requests.join(''));
  return socket;
}

/** The request with the usual key has run, and its response waits behind one that is held at `ahead`. */
async function queue(route, respond, spec) {
  const [ahead, queued] = [gate(), gate()];
  const app = await route((given) => {
    if (given.req.headers['idempotency-key'] !== 'ahead') {
      setImmediate(() => void queued.pass());
      return respond(given);
    }
    return ahead.pass().then(() => (spec.ownsResponse ? void given.res.send() : 'ahead'));
  }, spec);
  const socket = pipelined(app.port, ['ahead', 'key-1']);
  await Promise.all([ahead.reached, queued.reached]);
  return { app, socket, ahead };
}

eachServer(({ route }) => {
  it('marks a file that is too large as done while its reader stalls, and still delivers it', async () => {
    const app = await route(() => new StreamableFile(bytes(LARGE)), { options: longLease });
    const stalled = await app.open();
    await expectDone(app);
    expect(await sizeOf(stalled)).toBe(LARGE);
    await expectDone(app);
  });

  it('marks a file as done once its declared length is too large', async () => {
    const app = await route(() => new StreamableFile(unending(), { length: LARGE }), {
      options: longLease,
    });
    await app.open();
    await expectDone(app);
  });

  it.each(SENDERS)(
    'replays %s that fits, before its reader takes any',
    async (_name, send, spec) => {
      const size = 8 * CHUNK.length;
      const { app, socket, ahead } = await queue(route, (given) => send(bytes(size), given), {
        ...spec,
        options: longLease,
      });
      const retry = await retryUntilDecided(app);
      ahead.open();
      const delivered = (await text(socket)).split(LETTER).length - 1;
      expect({ replayed: await sizeOf(retry), delivered, runs: app.runs }).toEqual({
        replayed: size,
        delivered: size,
        runs: 2,
      });
    },
  );

  it.each(SENDERS)('never reruns %s that falls silent', async (_name, send, spec) => {
    const source = unending();
    const app = await route((given) => send(source, given), { ...spec, options: shortRun });
    const first = await app.open();
    await expectDone(app);

    source.end(' and the rest');
    const delivered = await text(first);
    expect({ delivered, replayed: (await app.send()).text, runs: app.runs }).toEqual({
      delivered: 'half and the rest',
      replayed: 'half and the rest',
      runs: 1,
    });
  });

  it('knows the outcome of a file that drips for ever', async () => {
    const app = await route(() => new StreamableFile(dripping()), {
      options: { ...shortRun, onAbandoned: 'reject' },
    });
    await app.open();
    await expectDone(app);
  });

  it('marks a silent file as done after one lease, long before maxRunTime', async () => {
    const app = await route(() => new StreamableFile(unending()), { options: { lease: LEASE } });
    await app.open();
    await expectDone(app);
  });

  it('does not take a callback that hangs before it has sent anything for a success', async () => {
    const hung = gate();
    const app = await route(({ res, run }) => void (run > 1 ? res.send('second') : hung.pass()), {
      ...own,
      options: { ...shortRun, onAbandoned: 'retry' },
    });
    app.send().catch(() => undefined);
    await hung.reached;
    await app.seen('lease-lost');
    expect(await text(await retryUntilDecided(app))).toBe('second');
  });

  it.each([
    ['stays', () => undefined],
    ['hangs up', (response) => response.destroy()],
  ])('does not take an unfinished failure for a success if its client %s', async (_name, act) => {
    const app = await route(
      (given) => {
        const raw = hijacked(given).writeHead(500);
        raw[given.run > 1 ? 'end' : 'write']('half of an error');
      },
      { ...own, options: { ...shortRun, onAbandoned: 'retry' } },
    );
    act(await app.open());
    const { statusCode: status } = await retryUntilDecided(app);
    expect({ status, runs: app.runs }).toEqual({ status: 500, runs: 2 });
  });

  it.each([...SENDERS, ['no answer', () => undefined, own] as const])(
    'never reruns %s that was pipelined when its connection closed',
    async (_name, send, spec) => {
      const { app, socket } = await queue(route, (given) => send(bytes(LARGE), given), {
        ...spec,
        options: { lease: LEASE },
      });
      socket.resetAndDestroy();
      await expectDone(app, 2);
    },
  );

  it('lets other work run while it reads ahead through many small chunks', async () => {
    const ROWS = 20_000;
    let [rows, rowsInFirstTurn] = [0, 0];
    function* table() {
      setImmediate(() => (rowsInFirstTurn = rows));
      for (; rows < ROWS; rows++) yield '1234567,a\n';
    }
    const app = await route(() => new StreamableFile(Readable.from(table())), {});
    expect((await app.send()).bytes).toHaveLength(ROWS * 10);
    expect(rowsInFirstTurn).toBeGreaterThan(0);
    expect(rowsInFirstTurn).toBeLessThan(ROWS / 2);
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
  it('does not call work done while an interceptor holds its result up', async () => {
    const held = gate();
    const intercept = (_context, next) =>
      next.handle().pipe(concatMap((value) => held.pass().then(() => value)));
    const app = await route(() => 'real', {
      decorators: [UseInterceptors({ intercept })],
      options: { lease: 300, maxRunTime: 300, onAbandoned: 'reject' },
    });
    const first = app.send();
    await held.reached;
    const retry = await until('the lease to lapse', async () => {
      const answer = await app.send();
      return answer.status === 409 ? undefined : answer;
    });
    expectRefusal(retry, 410, 'OUTCOME_UNKNOWN');
    held.open();
    const texts = [(await first).text, (await app.send()).text];
    expect({ texts, runs: app.runs }).toEqual({ texts: ['real', 'real'], runs: 1 });
  });
});

it.each(ADAPTERS)(
  'the interceptors of a pipelined replay end when its connection closes, on %s',
  async (adapter) => {
    const ahead = gate();
    let ended = 0;
    const intercept = (_context, next) => next.handle().pipe(finalize(() => ended++));
    const app = await startRoute(adapter, ({ run }) => (run === 1 ? 'real' : ahead.pass()), {
      providers: [{ provide: APP_INTERCEPTOR, useValue: { intercept } }],
    });
    await app.send();
    const socket = pipelined(app.port, ['ahead', 'key-1']);
    await app.seen('hit');
    socket.resetAndDestroy();
    await until('the interceptor to end', () => ended === 2);
  },
);

it('finishes a response whose key is marked as done, although the store has gone', async () => {
  const [store, source, outage] = [new MemoryStore(), unending(), gate()];
  const complete = async (key, claim, record) => {
    if (source.writableEnded) await outage.pass();
    return store.complete(key, claim, record);
  };
  const app = await startRoute('Express', () => new StreamableFile(source), {
    module: { store: tampered(store, { complete }), storeTimeout: 2 * LEASE, lease: LEASE },
  });
  const first = await app.open();
  await expectDone(app);
  source.end(' and the rest');
  expect(await text(first)).toBe('half and the rest');
});

it('removes the mark of work that then fails only once, so that a slow removal erases no later result', async () => {
  const [store, work, removal] = [new MemoryStore(), gate(), gate()];
  const renew = jest.spyOn(store, 'renew');
  let removals = 0;
  const remove = (key) =>
    (removals++ === 0 ? removal.pass() : Promise.resolve()).then(() => store.delete(key));
  const app = await startRoute(
    'Express',
    ({ res, run }) =>
      void (run > 1 ? res.send('paid') : work.pass().then(() => res.sendStatus(500))),
    {
      ...own,
      module: { store: tampered(store, { delete: remove }), storeTimeout: 50 },
      options: { lease: LEASE },
    },
  );
  const socket = pipelined(app.port, ['key-1']);
  await work.reached;
  socket.resetAndDestroy();
  await app.seen('complete');
  work.open();
  await app.seen('skip');
  const tries = renew.mock.calls.length;
  await until('two more tries', () => renew.mock.calls.length >= tries + 2);
  expect(removals).toBe(1);
  removal.open();
  await until('the retry', async () => (await app.send()).text === 'paid');
  expect([(await app.send()).replayed, app.runs]).toEqual([true, 2]);
});
