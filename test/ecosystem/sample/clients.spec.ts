import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import Stripe from 'stripe';
import { postOnce } from '../../../docs/snippets/client.js';
import { countRuns } from '../../../sample/show.js';
import { listen } from '../../support/plain.js';
import { LOOPBACK, startNode } from '../../support/servers/process.js';
import { startProxy, type Proxy } from '../../support/servers/proxy.js';
import { describeWith, failureOf } from '../../support/tools.js';

describe('the sample, behind a proxy that drops the first two responses', () => {
  let sampleUrl: string, proxy: Proxy;
  beforeAll(async () => {
    const { port } = await startNode('build/sample/main.js', { REDIS_URL: '', DATABASE_URL: '' });
    sampleUrl = `http://${LOOPBACK}:${port}`;
    proxy = await startProxy(port);
  });
  afterAll(() => proxy.close());

  async function expectOneOrder(place: (url: string) => Promise<unknown>) {
    let replies = 0;
    proxy.dropsReply = () => ++replies <= 2;
    const before = await countRuns(sampleUrl);
    expect(await place(`http://${LOOPBACK}:${proxy.port}/orders`)).toMatchObject({
      item: 'żółty długopis',
      quantity: 2,
    });
    const runs = (await countRuns(sampleUrl)) - before;
    expect({ retried: replies > 2, runs }).toEqual({ retried: true, runs: 1 });
  }
  const order = { item: 'żółty długopis', quantity: 2 };

  it("takes one order from Stripe's SDK, with its own keys, retries and form encoding", () =>
    expectOneOrder(() => {
      const options = {
        host: LOOPBACK,
        port: proxy.port,
        protocol: 'http',
        maxNetworkRetries: 3,
        telemetry: false,
      } as const;
      return new Stripe('sk_test_local', options).rawRequest('POST', '/orders', order);
    }));

  it("takes one order from the manual's client", () =>
    expectOneOrder(async (url) => (await postOnce(url, order)).json()));

  // test/chaos/manual-client.ts has its default deadline against a kill.
  it("makes the manual's client give up at its deadline", async () => {
    let tries = 0;
    proxy.dropsReply = () => ++tries > 0;
    const url = `http://${LOOPBACK}:${proxy.port}/orders`;
    const { message } = await failureOf(postOnce(url, order, { retryFor: 1000 }));
    expect({ message, retried: tries > 1 }).toEqual({ message: 'fetch failed', retried: true });
  });

  it.each([425, 502])("makes the manual's client give up on a lasting %d", async (failure) => {
    const tokens: unknown[] = [];
    const { port } = await listen((request, response) => {
      tokens.push(request.headers.authorization);
      response.writeHead(failure).end();
    });
    const { status } = await postOnce(`http://${LOOPBACK}:${port}`, order, {
      headers: { Authorization: 'a' },
    });
    expect({ status, tokens }).toEqual({ status: failure, tokens: Array(5).fill('a') });
  });

  describeWith(['curl'], 'curl', () => {
    it('places one order with --retry', () =>
      expectOneOrder(async (url) => {
        const flags = [
          '-s',
          '--noproxy',
          '*',
          '--retry',
          '3',
          '--retry-all-errors',
          '--retry-delay',
          '1',
          '-H',
          'Idempotency-Key: from-curl',
        ];
        const { stdout } = await promisify(execFile)('curl', [
          ...flags,
          '--data-urlencode',
          `item=${order.item}`,
          '-d',
          'quantity=2',
          url,
        ]);
        return JSON.parse(stdout);
      }));
  });
});
