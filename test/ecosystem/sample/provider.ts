import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { LOOPBACK } from '../../support/servers/process.js';

export type Moment = `${'before' | 'after'} the ${'charge' | 'lookup' | 'refund'}`;

/** The sample's provider, in this process so that it outlives the app, behind a relay that can hold its calls. */
export async function startProvider() {
  const fake = new FakeProvider();
  const fakeUrl = await fake.listen();
  const provider = {
    url: '',
    charges: fake.charges,
    refunds: fake.refunds,
    /** A hook that rejects makes the call fail with a 503. */
    hooks: {} as Partial<Record<Moment, () => Promise<unknown>>>,
    close() {
      relay.close().closeAllConnections();
      fake.onApplicationShutdown();
    },
  };

  async function forward(request) {
    const { method, url } = request;
    const call = method === 'GET' ? 'lookup' : url === '/refunds' ? 'refund' : 'charge';
    const body = (await text(request)) || undefined;
    await provider.hooks[`before the ${call}`]?.();
    const headers = { 'Idempotency-Key': request.headers['idempotency-key'] };
    const answer = await (await fetch(fakeUrl + url, { method, headers, body })).text();
    await provider.hooks[`after the ${call}`]?.();
    return answer;
  }
  const relay = createServer((request, response) => {
    forward(request).then(
      (answer) => response.end(answer),
      () => response.writeHead(503).end('null'),
    );
  });
  await once(relay.listen(0, LOOPBACK), 'listening');
  provider.url = `http://${LOOPBACK}:${(relay.address() as AddressInfo).port}`;
  return provider;
}
