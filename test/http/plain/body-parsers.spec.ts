import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, expectReplay, startRoute } from '../../support/apps.js';
import { typed } from '../../support/client.js';
import { CONNECT_SERVERS, expressOf, startConnect, startIdempotency } from '../../support/plain.js';

const JSON_TYPE = 'application/json';
const FORM_TYPE = 'application/x-www-form-urlencoded';
const order = { id: 'é 1', to: { name: 'Zoë', tags: [1, 2] } };
const reordered = '{ "to": { "tags": [1, 2], "name": "Zo\\u00eb" }, "id": "é 1" }';
const zipped = (type, text) => typed(type, gzipSync(text), { 'content-encoding': 'gzip' });

const asJson = { original: { body: order }, parsed: order, other: { body: { ...order, to: 1 } } };
const asForm = {
  original: typed(FORM_TYPE, 'id=%C3%A9%201&note=a%26b'),
  parsed: { id: 'é 1', note: 'a&b' },
  other: typed(FORM_TYPE, 'id=%C3%A9%201&note=c'),
};

/** `sent` is `original`, written in another way. */
const BODIES = [
  { kind: 'reordered JSON', ...asJson, sent: typed(JSON_TYPE, reordered) },
  {
    kind: 'chunked JSON',
    ...asJson,
    sent: typed(JSON_TYPE, reordered, { 'transfer-encoding': 'chunked' }),
  },
  { kind: 'gzipped JSON', ...asJson, sent: zipped(JSON_TYPE, reordered) },
  { kind: 'a reordered form', ...asForm, sent: typed(FORM_TYPE, 'note=a%26b&id=%c3%a9+1') },
];

describe.each(CONNECT_SERVERS)('on %s', (server) => {
  const parsers = [expressOf(server).json(), expressOf(server).urlencoded({ extended: true })];
  const CHAINS = {
    'before a body parser': (protect) => [protect, ...parsers],
    'after a body parser': (protect) => [...parsers, protect],
    'with no body parser': (protect) => [protect],
  };

  describe.each(Object.keys(CHAINS))('the middleware %s', (position) => {
    const hasParser = position !== 'with no body parser';

    /** `bodies` holds what each run of the handler was given. */
    async function start(module = {}, options = {}) {
      const bodies: unknown[] = [];
      async function handle(request, response) {
        bodies.push(hasParser ? request.body : await buffer(request));
        response.end(`plain ${bodies.length}`);
      }
      const protect = startIdempotency(module).middleware(options);
      return { bodies, ...(await startConnect(server, [...CHAINS[position](protect), handle])) };
    }

    it.each(BODIES)('compares $kind as Nest does', async ({ original, sent, other }) => {
      const module = { store: new MemoryStore() };
      const nest = await startRoute('Express', () => 'from Nest', { module });
      const plain = await start(module);
      await nest.send(original);
      const { text, replayed } = await plain.send(sent);
      expect({ text, replayed, runs: plain.bodies.length }).toEqual({
        text: 'from Nest',
        replayed: true,
        runs: 0,
      });
      expectRefusal(await plain.send(other), 422, 'KEY_REUSED');
    });

    it.each(BODIES)('leaves $kind for the handler', async ({ sent, parsed }) => {
      const app = await start();
      expectReplay(await app.send(sent), await app.send(sent));
      expect(app.bodies).toEqual([hasParser ? parsed : Buffer.from(sent.body)]);
    });

    it.each(BODIES)('finds a key in $kind', async ({ original, sent, parsed }) => {
      const app = await start({}, { key: 'body.id', header: false, required: true });
      expectReplay(await app.send(sent), await app.send(original));
      expect(app.bodies).toEqual([hasParser ? parsed : Buffer.from(sent.body)]);
      expect((await app.send({ body: { id: 'other' } })).text).toBe('plain 2');
      expectRefusal(await app.send({ body: { note: 'no id' } }), 400, 'KEY_REQUIRED');
    });

    it('takes an empty JSON body for no body', async () => {
      const app = await start();
      expectReplay(
        await app.send(typed(JSON_TYPE, '', { 'transfer-encoding': 'chunked' })),
        await app.send(),
      );
    });

    it('leaves JSON that is not valid for the parser or the handler to judge', async () => {
      const app = await start();
      const { status } = await app.send(typed(JSON_TYPE, '{"id":'));
      expect({ status, bodies: app.bodies }).toEqual(
        hasParser ? { status: 400, bodies: [] } : { status: 200, bodies: [Buffer.from('{"id":')] },
      );
    });

    if (position !== 'after a body parser') {
      it('compares a body that unzips to more than maxRequestSize by its bytes', async () => {
        const app = await start({}, { maxRequestSize: 1000 });
        const large = (letter) => zipped(JSON_TYPE, JSON.stringify({ id: letter.repeat(50_000) }));
        expectReplay(await app.send(large('x')), await app.send(large('x')));
        expectRefusal(await app.send(large('y')), 422, 'KEY_REUSED');
        expect(app.bodies).toHaveLength(1);
      });

      it('refuses a body of more than maxRequestSize', async () => {
        const app = await start({}, { maxRequestSize: 1000 });
        expectRefusal(await app.send({ body: { id: 'x'.repeat(1000) } }), 413, 'REQUEST_TOO_LARGE');
        expect(app.bodies).toEqual([]);
      });
    }
  });
});
