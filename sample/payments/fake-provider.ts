import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';
import { Injectable, type OnApplicationShutdown, type OnModuleInit } from '@nestjs/common';

export interface Charge {
  id: string;
  reference: string;
  amount: number;
}

/** A payment provider on loopback. Like a real one, it charges once for each Idempotency-Key. */
@Injectable()
export class FakeProvider implements OnModuleInit, OnApplicationShutdown {
  readonly charges = new Map<string, Charge>();
  url = '';
  /** Milliseconds between making a charge and answering. */
  latency = 0;

  private readonly server: Server = createServer((request, response) => {
    json(request).then(
      (body) => {
        const key = String(request.headers['idempotency-key'] ?? randomUUID());
        if (!this.charges.has(key)) {
          this.charges.set(key, { ...(body as Charge), id: `ch_${randomUUID()}` });
        }
        setTimeout(() => response.end(JSON.stringify(this.charges.get(key))), this.latency);
      },
      () => response.writeHead(400).end(),
    );
  });

  async onModuleInit(): Promise<void> {
    await once(this.server.listen(0, '127.0.0.1'), 'listening');
    this.url = `http://127.0.0.1:${(this.server.address() as AddressInfo).port}`;
  }

  onApplicationShutdown(): void {
    this.server.close().closeAllConnections();
  }
}

export async function charge(
  providerUrl: string,
  payment: Omit<Charge, 'id'>,
  idempotencyKey: string,
): Promise<Charge> {
  const response = await fetch(providerUrl, {
    method: 'POST',
    headers: { 'Idempotency-Key': idempotencyKey },
    body: JSON.stringify(payment),
  });
  return (await response.json()) as Charge;
}
