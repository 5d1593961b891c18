import { once } from 'node:events';
import { connect, createServer, Http2ServerResponse } from 'node:http2';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { expect, it } from '@jest/globals';
import { expectReplay } from '../../support/apps.js';
import { startIdempotency, startPlainRoute } from '../../support/plain.js';
import { LOOPBACK } from '../../support/servers/process.js';
import { afterTest } from '../../support/tools.js';

it("replays over HTTP/2, on a response that has Express's send()", async () => {
  class Response extends Http2ServerResponse {
    send(body: string) {
      this.end(body);
    }
  }
  let runs = 0;
  const protect = startIdempotency().middleware();
  const server = createServer({ Http2ServerResponse: Response } as never, (request, response) =>
    protect(request as never, response as never, () =>
      (response as Response).send(`run ${++runs}`),
    ),
  ).listen(0, LOOPBACK);
  await once(server, 'listening');
  const client = connect(`http://${LOOPBACK}:${(server.address() as AddressInfo).port}`);
  afterTest(() => (client.close(), server.close()));

  const post = () => text(client.request({ ':method': 'POST', 'idempotency-key': 'key-1' }).end());
  expect({ first: await post(), retry: await post() }).toEqual({ first: 'run 1', retry: 'run 1' });
});

it('replays where the global Promise has been replaced, as by zone.js', async () => {
  const app = await startPlainRoute('Express 5', ({ run }) => ({ run }));
  const native = Promise;
  globalThis.Promise = class extends native<unknown> {} as PromiseConstructor;
  afterTest(() => (globalThis.Promise = native));
  expectReplay(await app.send(), await app.send());
});
