import type { Call } from '../engine/call.js';
import type { KeyState, StoreEntry } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import type { Class } from '../codecs/codec.js';
import type { Values } from '../codecs/values.js';
import { isHeld, type Entries } from '../follow-ups/entries.js';
import { unlessUnreadable, type FoundStep, type StepIndex } from './step-index.js';

/** One step of a key. A step that threw, or was rolled back, has left nothing to show. */
export interface StepInspection {
  readonly name: string;
  readonly state: KeyState;
  /** What it returned. Missing if it has not finished, or its value was erased, not kept or cannot be decoded. */
  readonly value?: unknown;
}

/** What the store knows of a key. */
export interface Inspection {
  /** `failed`: its handler threw after a step had started, or it is past its point of no return, and nothing has finished it. */
  readonly state: KeyState | 'failed';
  /** When the store forgets the key. Missing if the store has no `timeLeft`, or the key is kept until it is settled. */
  readonly expiresAt?: Date;
  /**
   * In the order in which they began. Steps expire a little before their key, so an empty list does not prove that
   * nothing ran.
   */
  readonly steps: readonly StepInspection[];
  /** Once completed. It is `'not-kept'` if the work is done and its result is lost, and `'undone'` if it was never finished. */
  readonly result?: 'response' | 'value' | 'not-kept' | 'undone';
  /** This and `response` are the caller's own data, decrypted, so think before you show them. */
  readonly value?: unknown;
  readonly response?: {
    readonly status: number;
    readonly headers: Readonly<Record<string, string | string[]>>;
    readonly body: Buffer;
  };
}

type Result = Pick<Inspection, 'result' | 'value' | 'response'>;

/** Reads keys, without claiming them. */
export class Lookup {
  constructor(
    private readonly store: StoreClient,
    private readonly values: Values,
    private readonly index: StepIndex,
    private readonly entries: Entries,
  ) {}

  async inspect(call: Call, type?: Class): Promise<Inspection | undefined> {
    const entry = await this.store.get(call);
    const isKept = entry?.state !== 'running' && (await this.entries.readIfAny(call)).some(isHeld);
    const stored = entry || isKept ? call : (await this.index.firstSlot(call))?.slot;
    if (!stored) return undefined;
    const result = entry && this.resultIn(call, entry, type);
    const timeLeft = isKept ? undefined : await this.store.timeLeft(stored);
    const expiry = timeLeft !== undefined && { expiresAt: new Date(Date.now() + timeLeft) };
    const found = await this.index.stepsOf(call);
    const steps = await Promise.all(found.map((step) => this.inspectStep(step)));
    return { state: entry && !isKept ? entry.state : 'failed', ...expiry, steps, ...result };
  }

  /** The call with its record, if it would be a replay. It may throw the refusal that the call would get. */
  async findReplay(call: Call): Promise<Call | undefined> {
    const { store } = this;
    const askedAt = performance.now();
    const located = { ...call };
    await store.locate(located);
    const entry = await store.get(located);
    const record = entry && store.readForRetry(located, entry);
    if (!record || record.kind === 'done') return undefined;
    return { ...call, found: { record, storeTime: performance.now() - askedAt } };
  }

  private async inspectStep({ name, step, entry }: FoundStep): Promise<StepInspection> {
    const kept = await unlessUnreadable(() => this.resultIn(step, entry));
    return { name, state: entry.state, ...(kept?.result === 'value' && { value: kept.value }) };
  }

  private resultIn(call: Call, entry: StoreEntry, type?: Class): Result {
    if (entry.state !== 'completed') return {};
    const { record, isClosed } = this.store.decode(call, entry);
    switch (record.kind) {
      case 'done':
        return { result: record.hasFailed && isClosed ? 'undone' : 'not-kept' };
      case 'value':
        return { result: 'value', value: this.values.inspect(call, record, type) };
      case 'response':
        return { result: 'response', response: { ...record.head, body: record.body } };
    }
  }
}
