import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { expect, it } from '@jest/globals';
import {
  Catch,
  Header,
  HttpCode,
  HttpException,
  Redirect,
  Render,
  StreamableFile,
  UseFilters,
} from '@nestjs/common';
import ejs from 'ejs';
import { of } from 'rxjs';
import { eachStack, expectRefusal, expectReplay, type RouteSpec } from '../support/apps.js';
import { failureOf, gate, logged, tampered } from '../support/tools.js';

class Declined extends Error {}

@Catch(Declined)
class DeclinedFilter {
  catch(_error, host) {
    host
      .switchToHttp()
      .getResponse()
      .status(402)
      .header('x-reason', 'funds')
      .type('text/plain')
      .send(`Declined ${Math.random()}`);
  }
}

const own = { ownsResponse: true };
const hijacked = ({ res, raw }) => (res.hijack?.(), raw);
const noise = () => randomBytes(3000);

const STYLES: [name: string, status: number, handle: (given) => unknown, spec?: RouteSpec][] = [
  ['an object', 200, () => ({ id: Math.random(), at: new Date(), text: 'żółć 🙂' })],
  ['text', 200, () => `text ${Math.random()}`],
  ['a number', 200, () => Math.random()],
  ['null', 200, () => null],
  ['nothing', 200, () => undefined],
  ['a 204', 204, () => undefined, { decorators: [HttpCode(204)] }],
  ['a 204 with a value', 204, () => ({ dropped: true }), { decorators: [HttpCode(204)] }],
  ['the last value of an Observable', 200, () => of(1, { id: Math.random() })],
  ['a Buffer', 200, noise],
  [
    'a file from a Buffer',
    200,
    () => new StreamableFile(noise(), { type: 'application/pdf', disposition: 'attachment' }),
  ],
  ['a file from a stream', 200, () => new StreamableFile(Readable.from([noise(), noise()]))],
  [
    'a web Response',
    202,
    () => new Response(noise(), { status: 202, headers: { 'x-own': 'yes' } }),
  ],
  [
    'text with @Header()',
    200,
    () => `a,${Math.random()}`,
    { decorators: [Header('Content-Type', 'text/csv')] },
  ],
  [
    'a passthrough status and headers',
    202,
    ({ res }) => (
      res.status(202).header('location', `/${Math.random()}`).header('x-list', ['a', 'b']),
      {}
    ),
  ],
  [
    'a removed header',
    200,
    ({ res }) => void res.removeHeader('x-gone'),
    { decorators: [Header('x-gone', 'yes')] },
  ],
  [
    '@Redirect()',
    303,
    () => ({ url: `/paid/${Math.random()}` }),
    { decorators: [Redirect('/', 303)] },
  ],
  [
    'a 402 that a passthrough handler sends itself',
    402,
    ({ res }) => void res.status(402).send({ id: Math.random() }),
  ],
  ['@Res()', 201, ({ res }) => void res.status(201).send({ id: Math.random() }), own],
  ['@Res() that returns the response', 201, ({ res }) => res.status(201).send(noise()), own],
  [
    '@Res() that answers after it has returned',
    200,
    ({ res }) => void setTimeout(() => res.send({ id: Math.random() }), 20),
    own,
  ],
  [
    '@Res() with a redirect',
    302,
    ({ res }) => void res.status(302).redirect(`/${Math.random()}`),
    own,
  ],
  ['@Res() with a 404', 404, ({ res }) => void res.status(404).send({ id: Math.random() }), own],
  [
    '@Res() that answers and then throws',
    201,
    ({ res }) => {
      res.status(201).send({ id: Math.random() });
      throw new Error('after the answer');
    },
    own,
  ],
  [
    'raw writes',
    207,
    (given) => {
      const raw = hijacked(given).writeHead(207, 'Several', { 'X-Own': 'yes' });
      raw.write('c3a9', 'hex');
      raw.write(new Uint8Array(noise()));
      raw.end('é', 'latin1');
    },
    own,
  ],
  [
    'raw headers as a list',
    200,
    (given) =>
      void hijacked(given)
        .writeHead(200, ['x-a', '1', 'x-b', `${Math.random()}`])
        .end(),
    own,
  ],
  [
    'a writer that waits for each write and reuses its buffer',
    200,
    async (given) => {
      const raw = hijacked(given).writeHead(200, { 'content-length': 8 });
      const chunk = Buffer.alloc(4);
      for (const fill of 'ab') await new Promise((resolve) => raw.write(chunk.fill(fill), resolve));
      chunk.fill('x');
      raw.end();
    },
    own,
  ],
  [
    'an awaited pipeline',
    200,
    (given) => pipeline(Readable.from([noise(), noise()]), hijacked(given)),
    own,
  ],
  ['a thrown 402', 402, () => Promise.reject(new HttpException({ declined: Math.random() }, 402))],
  [
    "an exception filter's output",
    402,
    () => Promise.reject(new Declined()),
    { decorators: [UseFilters(DeclinedFilter)] },
  ],
];

eachStack(({ adapter, route, newStore }) => {
  it.each(STYLES.map(([name, status, handle, spec]) => ({ name, status, handle, spec })))(
    'replays $name',
    async ({ status, handle, spec }) => {
      const app = await route(handle, spec);
      const first = await app.send();
      const errorsBefore = logged('error').length;
      expectReplay(first, await app.send());
      expect([first.status, app.runs]).toEqual([status, 1]);
      expect(logged('error')).toHaveLength(errorsBefore);
    },
  );

  it('replays @Render()', async () => {
    const views = 'test/fixtures/views';
    const app = await route(({ run }) => ({ run }), {
      decorators: [Render('receipt.ejs')],
      setUp: (nest) =>
        adapter === 'Express'
          ? nest.setBaseViewsDir(views).engine('ejs', ejs.renderFile)
          : nest.setViewEngine({ engine: { ejs }, templates: views }),
    });
    const first = await app.send();
    expectReplay(first, await app.send());
    expect([first.text, app.runs]).toEqual(['<p>Receipt 1</p>\n', 1]);
  });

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
    expect([(await app.send()).text, app.runs]).toEqual(['first second', 1]);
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
    const store = await newStore();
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

  it('keeps a result of exactly maxResponseSize, and not one byte more', async () => {
    const app = await route(({ req }) => 'x'.repeat(req.body.size), {
      options: { maxResponseSize: 10 },
    });
    const [fits, over] = [
      { key: 'a', body: { size: 10 } },
      { key: 'b', body: { size: 11 } },
    ];
    expectReplay(await app.send(fits), await app.send(fits));
    expect((await app.send(over)).text).toHaveLength(11);
    expectRefusal(await app.send(over), 410, 'RESULT_UNAVAILABLE');
    expect(app.runs).toBe(2);
  });

  it.each([
    ['a file', (source) => new StreamableFile(source), {}],
    [
      'a file whose error handler ends the response',
      (source) => new StreamableFile(source).setErrorHandler((_, res) => res.end()),
      {},
    ],
    ['a pipeline', (source, given) => pipeline(source, hijacked(given)), own],
  ])('never replays %s that broke, and never reruns it', async (_name, respond, spec) => {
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
  });

  it('never replays a response that is shorter than it declared', async () => {
    const app = await route(
      (given) => void hijacked(given).writeHead(200, { 'content-length': 10 }).end('short'),
      own,
    );
    await failureOf(app.send());
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
  });

  it('stores no cookie, date or hop-by-hop header', async () => {
    const app = await route(({ res }) => {
      res.header('set-cookie', 'session=secret').header('date', 'Mon, 01 Jan 2001 00:00:00 GMT');
      res.header('connection', 'close, x-hop').header('x-hop', '1').header('x-kept', '1');
    });
    expect((await app.send()).headers['set-cookie']).toEqual(['session=secret']);
    const { response } = (await app.service.inspect('key-1', { from: 'header' }))!;
    expect(response?.headers).toEqual({ 'x-kept': '1' });
    expect((await app.send()).headers['set-cookie']).toBeUndefined();
  });
});
