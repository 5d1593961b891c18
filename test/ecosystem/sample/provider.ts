import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { LOOPBACK } from '../../support/servers/process.js';

export type Moment = 'before the charge' | 'after the charge' | 'after the lookup';

/** The sample's provider, in this process so that it outlives the app, behind a relay that can hold its calls. */
export async function startProvider() {
  const fake = new FakeProvider();
  await fake.onModuleInit();
  const provider = {
    url: '',
    charges: fake.charges,
    /** A hook that rejects makes the call fail with a 503. */
    hooks: {} as Partial<Record<Moment, () => Promise<unknown>>>,
    close() {
      relay.close().closeAllConnections();
      fake.onApplicationShutdown();
    },
  };

  async function forward(request) {
    const isCharge = request.method === 'POST';
    const body = isCharge ? (await buffer(request)).toString() : undefined;
    if (isCharge) await provider.hooks['before the charge']?.();
    const headers = { 'Idempotency-Key': request.headers['idempotency-key'] };
    const answer = await (await fetch(fake.url, { method: request.method, headers, body })).text();
    await provider.hooks[isCharge ? 'after the charge' : 'after the lookup']?.();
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
