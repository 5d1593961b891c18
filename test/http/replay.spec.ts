import { randomBytes } from 'node:crypto';
import { Readable } from 'node:stream';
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
import { expectRefusal, expectReplay, hijacked, type RouteSpec } from '../support/apps.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { logged } from '../support/tools.js';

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
const noise = () => randomBytes(3000);

type Style = [name: string, status: number, handle: (given) => unknown, spec?: RouteSpec];

const STYLES: Style[] = [
  ['an object', 200, () => ({ id: Math.random(), at: new Date(), text: 'żółć 🙂' })],
  ['text', 200, () => `text ${Math.random()}`],
  ['a number', 200, () => Math.random()],
  ['null', 200, () => null],
  ['nothing', 200, () => undefined],
  ['a 204 that the handler set', 204, ({ res }) => void res.status(204)],
  ['a Buffer', 200, noise],
  [
    'a file from a Buffer',
    200,
    () => new StreamableFile(noise(), { type: 'application/pdf', disposition: 'attachment' }),
  ],
  ['a file from a stream', 200, () => new StreamableFile(Readable.from([noise(), noise()]))],
  [
    'a value with a status and headers that the handler set',
    202,
    ({ res }) => (
      res.status(202).header('location', `/${Math.random()}`).header('x-list', ['a', 'b']),
      {}
    ),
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
];

const NEST_STYLES: Style[] = [
  ['a 204', 204, () => undefined, { decorators: [HttpCode(204)] }],
  ['a 204 with a value', 204, () => ({ dropped: true }), { decorators: [HttpCode(204)] }],
  ['the last value of an Observable', 200, () => of(1, { id: Math.random() })],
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
    { passthrough: true },
  ],
  [
    "an exception filter's output",
    402,
    () => Promise.reject(new Declined()),
    { decorators: [UseFilters(DeclinedFilter)] },
  ],
];

function itReplays(styles: Style[], route) {
  it.each(styles.map(([name, status, handle, spec]) => ({ name, status, handle, spec })))(
    'replays $name',
    async ({ status, handle, spec }) => {
      const app = await route(handle, spec);
      const first = await app.send();
      const errorsBefore = logged('error').length;
      expectReplay(first, await app.send());
      expect({ status: first.status, runs: app.runs }).toEqual({ status, runs: 1 });
      expect(logged('error')).toHaveLength(errorsBefore);
    },
  );
}

eachServer(({ route }) => {
  it('describes the first body, whoever had set its language', async () => {
    const negotiate = ({ headers }, response, next) => {
      response.setHeader('Content-Language', headers['accept-language']);
      next();
    };
    const app = await route(() => 'Dziękujemy', { middleware: [negotiate] });
    const speaking = (language) => app.send({ headers: { 'accept-language': language } });
    expectReplay(await speaking('pl'), await speaking('en'));
  });

  itReplays(STYLES, route);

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

eachStack(({ adapter, route }) => {
  itReplays(NEST_STYLES, route);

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
    expect({ text: first.text, runs: app.runs }).toEqual({ text: '<p>Receipt 1</p>\n', runs: 1 });
  });
});
