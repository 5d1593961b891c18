import { once } from 'node:events';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { expect, it } from '@jest/globals';
import { StreamableFile } from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, expectReplay, hijacked } from '../support/apps.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { failureOf, gate, tampered } from '../support/tools.js';

const own = { ownsResponse: true };

async function expectBrokenStreamDone(route, respond, spec = {}) {
  const failure = gate();
  const chunks = async function* () {
    yield Buffer.from('half');
    await failure.pass();
    throw new Error('disk gone');
  };
  const app = await route(
    (given) => respond(Readable.from(chunks(), { objectMode: false }), given),
    spec,
  );
  const response = await app.open();
  failure.open();
  await buffer(response).catch(() => undefined);
  await app.seen('complete');
  expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
  expect(app.runs).toBe(1);
}

eachServer(({ route }) => {
  it('streams as the handler writes, and replays the whole', async () => {
    const rest = gate();
    const chunks = async function* () {
      yield Buffer.from('first ');
      await rest.pass();
      yield Buffer.from('second');
    };
    const app = await route(() => new StreamableFile(Readable.from(chunks())));
    const response = await app.open();
    await once(response, 'readable');
    expect(response.read().toString()).toBe('first ');
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    rest.open();
    await buffer(response);
    const { text } = await app.send();
    expect({ text, runs: app.runs }).toEqual({ text: 'first second', runs: 1 });
  });

  it.each([
    ['a value', () => ({ ok: true }), {}],
    [
      'a stream of known length',
      () =>
        new StreamableFile(Readable.from([Buffer.from('ab'), Buffer.from('cd')]), { length: 4 }),
      {},
    ],
    [
      'a stream of unknown length',
      () => new StreamableFile(Readable.from([Buffer.from('ab')])),
      {},
    ],
    [
      'raw writes of known length',
      (given) => void hijacked(given).writeHead(200, { 'content-length': 2 }).write('ab'),
      own,
    ],
    [
      'flushed headers with no body',
      (given) => (hijacked(given).writeHead(204).flushHeaders(), void given.raw.end()),
      own,
    ],
  ])('does not finish %s until it is stored', async (_name, handle, spec) => {
    const store = new MemoryStore();
    const storing = gate();
    const complete = (key, claim, record) =>
      storing.pass().then(() => store.complete(key, claim, record));
    const app = await route(handle, { ...spec, module: { store: tampered(store, { complete }) } });
    let finished = false;
    const first = app.send().finally(() => (finished = true));
    await storing.reached;
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    expect(finished).toBe(false);
    storing.open();
    expectReplay(await first, await app.send());
  });

  it('reads no faster than the client does, and delivers a result that is too large to keep', async () => {
    const [chunk, total] = [Buffer.alloc(64 * 1024), 1024];
    let produced = 0;
    const chunks = function* () {
      for (; produced < total; produced++) yield chunk;
    };
    const app = await route(
      () => new StreamableFile(Readable.from(chunks(), { objectMode: false })),
    );
    const response = await app.open();
    for (let trip = 0; trip < 5; trip++) expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    expect(produced).toBeLessThan(total / 2);
    let received = 0;
    for await (const { length } of response) received += length;
    expect(received).toBe(total * chunk.length);
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    expect(app.runs).toBe(1);
  });

  it.each([
    ['a file', (source) => new StreamableFile(source), {}],
    ['a pipeline', (source, given) => pipeline(source, hijacked(given)), own],
  ])('never replays %s that broke, and never reruns it', (_name, respond, spec) =>
    expectBrokenStreamDone(route, respond, spec),
  );

  it('never replays a response that is shorter than it declared', async () => {
    const app = await route(
      (given) => void hijacked(given).writeHead(200, { 'content-length': 10 }).end('short'),
      own,
    );
    await failureOf(app.send());
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
  });
});

eachStack(({ route }) => {
  it('never replays a file that broke, although its error handler ends the response', () =>
    expectBrokenStreamDone(route, (source) =>
      new StreamableFile(source).setErrorHandler((_, res) => res.end()),
    ));
});
