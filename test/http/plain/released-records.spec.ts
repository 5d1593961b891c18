// Records that a released Nest app has stored, for a route that has since moved out of Nest.
import { describe, expect, it } from '@jest/globals';
import multer from 'multer';
import { MemoryStore } from 'nestjs-idempotency';
import { golden } from '../../formats/released.js';
import type { PortableSpec } from '../../support/apps.js';
import { typed, type Sent } from '../../support/client.js';
import { PLAIN_SERVERS, startPlainRoute } from '../../support/plain.js';

const claim = { token: 'token', lease: 60_000, ttl: 60_000, mayTakeOver: true };

const form = typed(
  'multipart/form-data; boundary=b',
  '--b\r\nContent-Disposition: form-data; name="note"\r\n\r\nhi\r\n--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\ntext\r\n--b--\r\n',
);
const onFastify = (fastify) => fastify.addContentTypeParser('*', (_req, _body, done) => done(null));

/** The request behind each record, but for those that need Nest's versioning or host routing. */
const REQUESTS: Record<string, { sent?: Sent; spec?: PortableSpec; needsConnect?: boolean }> = {
  'a JSON response to a scoped request with a query': {
    sent: { path: '/things/1?b=%C3%A9&a=1', body: { z: [1.5, null], a: 'é' } },
    spec: { options: { scope: () => 'user-1' } },
  },
  'a text response to a request with a token': {
    sent: { headers: { authorization: 'Bearer token' } },
  },
  'a thrown response to a request with a cookie': { sent: { headers: { cookie: 'a=b' } } },
  'a raw response to a webhook': {
    sent: { body: { id: 'evt 1' } },
    spec: {
      options: {
        key: 'body.id',
        header: false,
        scope: false,
        fingerprint: false,
        process: 'Things.create',
      },
    },
  },
  'a picked fingerprint': {
    sent: { body: { amount: 1 } },
    spec: { options: { fingerprint: 'body.amount' } },
  },
  'an unparsed body': { sent: typed('application/xml', '<a/>'), spec: { onFastify } },
  'an unparsed form': { sent: form, spec: { onFastify } },
  'an upload': { sent: form, spec: { middleware: [multer().single('file')] }, needsConnect: true },
  'a response that was not kept': {},
  "a route's value": {},
};

describe.each(PLAIN_SERVERS)('plain %s', (server) => {
  const names = Object.keys(REQUESTS).filter(
    (name) => server !== 'Fastify' || !REQUESTS[name].needsConnect,
  );

  it.each(names)('replays %s', async (name) => {
    const { sent, spec } = REQUESTS[name];
    const store = new MemoryStore();
    for (const { key, fingerprint, record } of golden[name].writes) {
      await store.complete(key, { ...claim, fingerprint }, Buffer.from(record, 'base64'));
    }
    const app = await startPlainRoute(server, () => 'again', { ...spec, module: { store } });
    const { status, headers, bytes } = await app.send(sent);
    expect({
      status,
      type: headers['content-type'] ?? null,
      location: headers.location ?? null,
      body: bytes.toString('latin1'),
      runs: app.runs,
    }).toEqual({ ...golden[name].answer, runs: 0 });
  });
});
