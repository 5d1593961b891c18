import { Readable } from 'node:stream';
import { expect, it } from '@jest/globals';
import { StreamableFile } from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency';
import { from, map } from 'rxjs';
import { expectRefusal } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { failureOf, gate, tampered } from '../support/tools.js';

/** The client hangs up while `handle` waits for its work, and a retry gets what it then answers. */
async function expectFollowed(route, handle, spec = {}) {
  const [work, closed, client] = [gate(), gate(), new AbortController()];
  const app = await route(
    (given) => (given.raw.on('close', closed.pass), handle(work.pass(), given)),
    spec,
  );
  const first = failureOf(app.send({ signal: client.signal }));
  await work.reached;
  client.abort();
  await Promise.all([first, closed.reached]);
  expectRefusal(await app.send(), 409, 'KEY_IN_USE');
  work.open();
  await app.seen('complete');
  const { text } = await app.send();
  expect({ text, runs: app.runs }).toEqual({ text: 'real', runs: 1 });
}

eachServer(({ route }) => {
  it('keeps a response whose client hangs up while the store is writing it', async () => {
    const [store, write, closed, client] = [
      new MemoryStore(),
      gate(),
      gate(),
      new AbortController(),
    ];
    const complete = (key, claim, record) =>
      write.pass().then(() => store.complete(key, claim, record));
    const app = await route(({ raw }) => (raw.on('close', closed.pass), 'real'), {
      module: { store: tampered(store, { complete }) },
    });
    const first = failureOf(app.send({ signal: client.signal }));
    await write.reached;
    client.abort();
    await Promise.all([first, closed.reached]);
    write.open();
    await app.seen('complete');
    expect({ text: (await app.send()).text, runs: app.runs }).toEqual({ text: 'real', runs: 1 });
  });

  it.each([
    ['a value', (work) => work.then(() => 'real'), {}],
    [
      '@Res()',
      (work, { res }) => void work.then(() => void res.send('real')),
      { ownsResponse: true },
    ],
    [
      'raw writes that wait for their callbacks',
      async (work, { res, raw }) => {
        res.hijack?.();
        await work;
        for (const part of ['re', 'al']) {
          await new Promise((resolve, reject) =>
            raw.write(part, (error) => (error ? reject(error as Error) : resolve(0))),
          );
        }
        raw.end();
      },
      { ownsResponse: true },
    ],
  ])('follows %s past a hang-up', (_name, handle, spec) => expectFollowed(route, handle, spec));

  it.each([
    [
      'a file',
      () =>
        new StreamableFile(
          new Readable({
            read() {
              if (!this.readableDidRead) this.push('half');
            },
          }),
        ),
      {},
    ],
    [
      'a writer that ends early',
      ({ res, raw }) => (res.hijack?.(), void raw.on('close', () => raw.end()).write('half')),
      { ownsResponse: true },
    ],
    [
      'a writer that gives up',
      ({ res, raw }) => (res.hijack?.(), void raw.write('half')),
      { ownsResponse: true, options: { lease: 200 } },
    ],
  ])('marks %s as done when the client hangs up in the middle', async (_name, handle, spec) => {
    const app = await route(handle, spec);
    (await app.open()).destroy();
    await app.seen('complete');
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    expect(app.runs).toBe(1);
  });

  it('marks a @Res() handler that never answers a client that has gone as done, until it does', async () => {
    const [work, client] = [gate(), new AbortController()];
    const app = await route(({ res }) => void work.pass().then(() => void res.send('late')), {
      ownsResponse: true,
      options: { lease: 200 },
    });
    const first = failureOf(app.send({ signal: client.signal }));
    await work.reached;
    client.abort();
    await Promise.all([first, app.seen('complete')]);
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    work.open();
    await until('the late answer', async () => (await app.send()).text === 'late');
    expect(app.runs).toBe(1);
  });
});

eachStack(({ route }) => {
  it('follows an Observable past a hang-up', () =>
    expectFollowed(route, (work) => from(work).pipe(map(() => 'real'))));
});
