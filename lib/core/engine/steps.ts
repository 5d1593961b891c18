import type { Call } from './call.js';
import { isRefusal, refuse } from '../errors.js';
import { subKeyOf } from '../identity/keys.js';
import { claimFor } from './engine.js';
import { DONE, type IdempotencyRecord } from './record.js';
import type { StoreGateway } from './store-gateway.js';
import type { Recorder } from './transactor.js';
import type { Class, Values } from './values.js';
import { valueWork, type Perform, type Work } from './work.js';

/** `forget` reads the index in pages, so that a slot that has expired hides no later one. */
const INDEX_PAGE = 16;

/**
 * A step is a call of its own below its attempt's key, with the same fingerprint. A store cannot
 * list keys, so numbered slots hold the steps' names. The first slot also refuses a retry with
 * another fingerprint, whichever step that retry asks for.
 */
export class Steps {
  private names?: (string | undefined)[];
  private indexing?: Promise<void>;

  constructor(
    private readonly perform: Perform,
    private readonly gateway: StoreGateway,
    private readonly values: Values,
    private readonly parent: Call,
  ) {}

  async run<T>(name: string, fn: () => T | Promise<T>, type?: Class): Promise<T> {
    await this.enter(name);
    const work = valueWork(this.values, () => fn(), { type });
    return (await this.perform(below(this.parent, 'step', name), work)).value;
  }

  /**
   * Such a step makes no claim, which a transaction that began earlier might not see. Its record is
   * simply inserted, so of two attempts that both run it, only one can commit.
   */
  async runInTransaction<T>(
    name: string,
    transact: (recorder: Recorder<T>) => Promise<T>,
    signal: AbortSignal,
    type?: Class,
  ): Promise<T> {
    const { gateway } = this;
    const step = below(this.parent, 'step', name);
    const insert = gateway.inserterFor(step, claimFor(step));
    const work = valueWork(this.values, () => transact(recorder), { type });
    const recorder: Recorder<T> = {
      signal,
      retryAfter: step.policy.retryAfter,
      async write(tx, value): Promise<void> {
        const record = work.committedRecordOf(value, step);
        if (await insert(tx, gateway.fit(step, record))) return;
        throw refuse.claimLost(step.policy.retryAfter);
      },
      fate: () =>
        gateway.get(step).then(
          (entry) => (entry?.state === 'completed' ? 'committed' : 'lost'),
          () => 'open',
        ),
    };

    await this.enter(name);
    const entry = await gateway.get(step);
    if (entry?.state !== 'completed') return transact(recorder);
    if (entry.fingerprint !== step.fingerprint) throw refuse.reused();
    const record = gateway.read(step, entry);
    if (record.kind === 'done') throw refuse.outcomeUnknown();
    return work.replay(record, step);
  }

  /** One at a time, or parallel steps would contend for a slot. */
  private enter(name: string): Promise<void> {
    const index = (): Promise<void> => this.index(name);
    return (this.indexing = this.indexing ? this.indexing.then(index, index) : index());
  }

  private async index(name: string): Promise<void> {
    const names = (this.names ??= []);
    while (!names.includes(name)) {
      const slot = below(this.parent, 'slot', String(names.length));
      names.push(await this.fill(slot, name));
    }
  }

  /** Writes `name` if the slot is free. Gives the name that the slot holds, unless that was lost. */
  private async fill(slot: Call, name: string): Promise<string | undefined> {
    const work: Work<string | undefined> = {
      ...valueWork(this.values, () => name, {}),
      outcomeOf: () => ({ record: this.values.encodeStepName(name) }),
      replay: (record) => this.values.decodeStepName(record),
    };
    try {
      return (await this.perform(slot, work)).value;
    } catch (error) {
      // An older instance could not encode the name. The step's own record still guards the step.
      if (isRefusal(error) && error.code === 'IDEMPOTENCY_OUTCOME_UNKNOWN') return undefined;
      throw error;
    }
  }
}

export async function forgetSteps(
  gateway: StoreGateway,
  values: Values,
  parent: Call,
): Promise<boolean> {
  const forgetSlot = async (number: number): Promise<boolean> => {
    const slot = below(parent, 'slot', String(number));
    const entry = await gateway.get(slot);
    if (entry?.state === 'completed') {
      const name = values.decodeStepName(readSlot(gateway, slot, entry));
      if (name !== undefined) await gateway.delete(below(parent, 'step', name));
    }
    return entry !== undefined && gateway.delete(slot);
  };
  for (let first = 0; ; first += INDEX_PAGE) {
    const page = Array.from({ length: INDEX_PAGE }, (_, offset) => forgetSlot(first + offset));
    if (!(await Promise.all(page)).includes(true)) return first > 0;
  }
}

function readSlot(
  gateway: StoreGateway,
  slot: Call,
  entry: { fingerprint: string; record: Buffer },
): IdempotencyRecord {
  try {
    return gateway.read(slot, entry);
  } catch (error) {
    // Its step stays, since nothing else has the name.
    if (isRefusal(error) && error.code === 'IDEMPOTENCY_RECORD_UNREADABLE') return DONE;
    throw error;
  }
}

function below(parent: Call, kind: 'step' | 'slot', name: string): Call {
  const { policy } = parent;
  // A dead attempt's step can outlast that attempt's own lease by up to one lease.
  const wait = {
    retries: Infinity,
    interval: 25,
    multiplier: 2,
    maxInterval: 500,
    maxTotal: policy.lease,
  };
  return {
    ...parent,
    storeKey: subKeyOf(parent.storeKey, kind, name),
    policy: {
      ...policy,
      onConflict: 'wait',
      wait,
      // An earlier attempt may have run the step, so it never runs unprotected.
      onStoreError: 'reject',
      ...(kind === 'slot' && { onAbandoned: 'retry', maxResponseSize: Infinity }),
    },
    isStep: true,
    step: kind === 'step' ? name : undefined,
  };
}
