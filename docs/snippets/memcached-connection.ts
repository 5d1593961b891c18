import { setTimeout as sleep } from 'node:timers/promises';
import memjs, { type Client } from 'memjs';

const TIMEOUT_SECONDS = 2;
const OPTIONS = {
  timeout: TIMEOUT_SECONDS,
  retries: 1, // One try: a repeated command could undo a later one.
  failover: false, // Another server would report a miss.
  logger: { log: () => undefined }, // The module logs failures, without flooding.
};

export class Connection {
  private client?: Client;

  constructor(private readonly servers: string) {}

  async ask<T>(send: (client: Client) => Promise<T>): Promise<T> {
    const client = (this.client ??= memjs.Client.create(this.servers, { ...OPTIONS }));
    // memjs may never answer a call whose connection was closed.
    const deadline = sleep(TIMEOUT_SECONDS * 1000, undefined, { ref: false }).then(() =>
      Promise.reject(new Error('Memcached did not answer.')),
    );
    try {
      return await Promise.race([send(client), deadline]);
    } catch (error) {
      // memjs keeps half of a broken reply, and would read later replies as the rest of it.
      if (this.client === client) this.close();
      throw error;
    }
  }

  close(): void {
    this.client?.close();
    this.client = undefined;
  }
}
