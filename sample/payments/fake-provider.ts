import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';
import { Injectable, type OnApplicationShutdown } from '@nestjs/common';
import type { Charge } from './payment-provider.js';

/** A payment provider on loopback. Like a real one, it charges or refunds once for each Idempotency-Key. */
@Injectable()
export class FakeProvider implements OnApplicationShutdown {
  readonly charges = new Map<string, Charge>();
  readonly refunds = new Map<string, { id: string; charge: string }>();
  /** Milliseconds between moving money and answering. */
  latency = 0;

  private readonly server: Server = createServer((request, response) => {
    const key = String(request.headers['idempotency-key'] ?? randomUUID());
    const made: Map<string, object> = request.url === '/refunds' ? this.refunds : this.charges;
    const answer = (): void => void response.end(JSON.stringify(made.get(key) ?? null));
    if (request.method === 'GET') return answer();
    json(request).then(
      (body) => {
        if (!made.has(key)) made.set(key, { ...(body as object), id: randomUUID() });
        setTimeout(answer, this.latency).unref();
      },
      () => response.writeHead(400).end(),
    );
  });

  /** Resolves to its URL. */
  async listen(): Promise<string> {
    await once(this.server.listen(0, '127.0.0.1'), 'listening');
    return `http://127.0.0.1:${(this.server.address() as AddressInfo).port}`;
  }

  onApplicationShutdown(): void {
    this.server.close().closeAllConnections();
  }
}
