export interface Charge {
  id: string;
  customer: string;
  amount: number;
}

/** Stands for your provider's SDK. Each `key` is sent as the provider's own idempotency key. */
export class PaymentProvider {
  constructor(private readonly url: string) {}

  charge({ customer, amount }: Omit<Charge, 'id'>, key: string): Promise<Charge> {
    return this.send('POST', '/charges', key, { customer, amount });
  }

  /** The charge that was made with this key, or `null` if there is none. */
  findCharge(key: string): Promise<Charge | null> {
    return this.send('GET', '/charges', key);
  }

  async refund(charge: string, key: string): Promise<void> {
    await this.send('POST', '/refunds', key, { charge });
  }

  /** Throws on a failure, so that an outage is never taken for a charge, or for the lack of one. */
  private async send<T>(method: string, path: string, key: string, body?: object): Promise<T> {
    const headers = { 'Idempotency-Key': key };
    const response = await fetch(this.url + path, { method, headers, body: JSON.stringify(body) });
    if (!response.ok) throw new Error(`The payment provider answered ${response.status}.`);
    return (await response.json()) as T;
  }
}
