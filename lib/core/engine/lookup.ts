import type { Call } from './call.js';
import { forgetSteps } from './steps.js';
import type { StoreGateway } from './store-gateway.js';
import type { Class, Values } from './values.js';

/** What the store knows of a key. */
export interface Inspection {
  readonly state: 'running' | 'abandoned' | 'completed';
  /** Once completed: an HTTP response, a value, or "done, result not kept". */
  readonly result?: 'response' | 'value' | 'not-kept';
  readonly value?: unknown;
  readonly response?: {
    readonly status: number;
    readonly headers: Readonly<Record<string, string | string[]>>;
    readonly body: Buffer;
  };
}

/** Reads and removes keys, without claiming them. */
export class Lookup {
  constructor(
    private readonly gateway: StoreGateway,
    private readonly values: Values,
  ) {}

  async inspect(call: Call, type?: Class): Promise<Inspection | undefined> {
    const entry = await this.gateway.get(call);
    if (entry?.state !== 'completed') return entry && { state: entry.state };

    const { state } = entry;
    const record = this.gateway.read(call, entry);
    switch (record.kind) {
      case 'done':
        return { state, result: 'not-kept' };
      case 'value':
        return { state, result: 'value', value: this.values.decode(call, record, type) };
      case 'response':
        return { state, result: 'response', response: { ...record.head, body: record.body } };
    }
  }

  /** The call with its record, if it would be a replay. */
  async findReplay(call: Call): Promise<Call | undefined> {
    const askedAt = performance.now();
    const entry = await this.gateway.get(call);
    if (entry?.state !== 'completed' || entry.fingerprint !== call.fingerprint) return undefined;
    const record = this.gateway.read(call, entry);
    if (record.kind === 'done') return undefined;
    return { ...call, found: { record, storeTime: performance.now() - askedAt } };
  }

  async forget(call: Call): Promise<boolean> {
    // Steps first: if that fails, the key still blocks a rerun that would skip them.
    const hadSteps = await forgetSteps(this.gateway, this.values, call);
    return (await this.gateway.delete(call)) || hadSteps;
  }
}
