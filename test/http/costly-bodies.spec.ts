// Small bodies that parse into large data. Where the cost did not follow the bytes, these would fail or hang.
import { describe, expect, it } from '@jest/globals';
import multer from 'multer';
import { MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, expectReplay, startContext, startRoute } from '../support/apps.js';
import { typed } from '../support/client.js';
import { formOf, type Part } from '../support/forms.js';
import { startPlainRoute } from '../support/plain.js';
import { failureOf, tampered } from '../support/tools.js';

const numbered = ({ run }) => ({ run });
const fields = (...names: string[]) => formOf(names.map((name): Part => [name, 'a']));

/** Nest's own upload interceptors close the gaps in a list since Nest 12, and Multer does not. */
const start = (options, module = {}) =>
  startRoute('Express', numbered, { middleware: [multer().any()], options, module });

describe.each([
  {
    compared: 'the whole form',
    options: {},
    released: [
      'oyHz-2vDYj8rK9bHkK8qia5-lzErh7vgB16utQGYoJ4',
      '72b5JvgIE8C0mRQv3EMat627E5YYJY5TtYaqzOjgFUM',
    ],
  },
  {
    compared: 'a picked body',
    options: { fingerprint: 'body' },
    released: [
      'GRQjkHMOB12D_0SkbHCNABWMT8cIdnjNAPPhIUdrTfM',
      'K0XnS11DTYaMy-ZBy1davKvgfo5m29Tjt-fpJswyZwU',
    ],
  },
])('a sparse array in $compared', ({ options, released }) => {
  it('keeps the fingerprint of the first release, up to 100,000 holes', async () => {
    const store = new MemoryStore();
    const fingerprints: string[] = [];
    const claim = (key, given) => (fingerprints.push(given.fingerprint), store.claim(key, given));
    const app = await start(options, { store: tampered(store, { claim }) });
    await app.send(
      formOf([
        ['qty[3]', 'a'],
        ['qty[7][2]', 'b'],
        ['tags[]', 'c'],
      ]),
    );
    await app.send(fields('qty[100000]'));
    expect(fingerprints).toEqual(released);
  });

  it('is compared by its indexes and members, however long it is', async () => {
    const app = await start(options);
    const original = fields('qty[4000000000]', 'qty[7]');
    const first = await app.send(original);
    const others = [
      fields('qty[4000000001]', 'qty[7]'),
      fields('qty[4000000000]', 'qty[8]'),
      fields('qty[4000000000]', 'qty[3999999992]'),
      fields('qty[4000000000][0]', 'qty[7]'),
      fields('qty[4000000000]', 'qty[7]', 'qty[5000000000]'),
      fields('qty[4000000000]'),
      { ...original, body: original.body.replace('\r\na\r\n', '\r\nb\r\n') },
    ];
    for (const other of others) expectRefusal(await app.send(other), 422, 'KEY_REUSED');
    expectReplay(first, await app.send(fields('qty[7]', 'qty[4000000000]')));
  });

  it('is cheap when there are thousands of shorter ones, in any order', async () => {
    const app = await start(options);
    const names = Array.from({ length: 6000 }, (_, index) => `qty${index}[99999]`);
    const first = await app.send(fields(...names));
    expectReplay(first, await app.send(fields(...names.toReversed())));
    expect({ status: first.status, runs: app.runs }).toEqual({ status: 200, runs: 1 });
  });
});

it('a form field counts even if its index is too large for an array', async () => {
  const app = await start({});
  await app.send(fields('qty[5000000000]'));
  expectRefusal(await app.send(fields('qty[5000000001]')), 422, 'KEY_REUSED');
});

it('a form field that is nested thousands of levels deep is refused', async () => {
  const app = await start({});
  expectRefusal(await app.send(fields(`a${'[0]'.repeat(5000)}`)), 413, 'REQUEST_TOO_LARGE');
});

it('a sparse array in a service call is compared by its length too', async () => {
  const { service } = await startContext();
  const call = (length) =>
    service.execute('key', () => length, {
      process: 'default',
      fingerprint: Object.assign(['a'], { length }),
    });
  await call(4e9);
  expect((await failureOf(call(4e9 + 1))).code).toBe('IDEMPOTENCY_KEY_REUSED');
});

it('the search for rounded integers reads a raw body with unclosed quotes once', async () => {
  const keepRawBody = (req, _res, next) =>
    void req.toArray().then((chunks) => {
      next(void Object.assign(req, { rawBody: Buffer.concat(chunks), body: { id: 2 ** 60 } }));
    });
  const app = await startPlainRoute('Express 5', numbered, { middleware: [keepRawBody] });
  const sent = typed('text/plain', '\\"'.repeat(400_000));
  expectReplay(await app.send(sent), await app.send(sent));
});
