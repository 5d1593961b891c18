import type { Call } from './call.js';
import { isRefusal, refuse } from '../errors.js';
import type { Executor } from './executor.js';
import { subKeyOf } from '../identity/keys.js';
import { DONE, type IdempotencyRecord } from './record.js';
import type { StoreGateway } from './store-gateway.js';
import type { Class, Values } from './values.js';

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
    private readonly executor: Executor,
    private readonly parent: Call,
  ) {}

  async run<T>(name: string, fn: () => T | Promise<T>, type?: Class): Promise<T> {
    // One at a time, or parallel steps would contend for a slot.
    const index = (): Promise<void> => this.index(name);
    await (this.indexing = this.indexing ? this.indexing.then(index, index) : index());
    const { value } = await this.executor.execute(below(this.parent, 'step', name), () => fn(), {
      type,
    });
    return value;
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
    const { engine, values } = this.executor;
    const found = await engine.admit(slot).catch((error: unknown) => {
      // An older instance could not encode the name. The step's own record still guards the step.
      if (isRefusal(error) && error.code === 'IDEMPOTENCY_OUTCOME_UNKNOWN') return DONE;
      throw error;
    });
    if (found?.kind !== 'run') return found && values.decodeStepName(found);
    if (await found.complete(values.encodeStepName(name))) return name;
    throw refuse.claimLost(slot.policy.retryAfter);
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
