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
    const key = String(request.headers['idempotency-key'] ?? randomUUID());
    if (request.method === 'GET') {
      response.end(JSON.stringify(this.charges.get(key) ?? null));
      return;
    }
    json(request).then(
      (body) => {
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
  return read<Charge>(response);
}

/** The charge that was made with this key, or `null` if there is none. */
export async function findCharge(
  providerUrl: string,
  idempotencyKey: string,
): Promise<Charge | null> {
  return read(await fetch(providerUrl, { headers: { 'Idempotency-Key': idempotencyKey } }));
}

/** Throws on a failure, so that an outage is never taken for a charge, or for the lack of one. */
async function read<T>(response: Response): Promise<T> {
  if (!response.ok) throw new Error(`The payment provider answered ${response.status}.`);
  return (await response.json()) as T;
}
