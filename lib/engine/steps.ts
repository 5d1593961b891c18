import type { Call } from './call.js';
import { isRefusal } from './errors.js';
import type { Executor } from './executor.js';
import { subKeyOf } from './keys.js';
import type { StoreGateway } from './store-gateway.js';
import type { Class } from './values.js';

/** `forget` reads the index in pages, so that a slot that has expired hides no later one. */
const INDEX_PAGE = 16;

/**
 * A step is a call of its own below its attempt's key, with the same fingerprint. A store cannot
 * list keys, so numbered slots hold the steps' names. The first slot also refuses a retry with
 * another fingerprint, whichever step that retry asks for.
 */
export class Steps {
  private names?: string[];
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
      names.push((await this.executor.execute(slot, () => name)).value);
    }
  }
}

export async function forgetSteps(
  gateway: StoreGateway,
  executor: Executor,
  parent: Call,
): Promise<boolean> {
  const forgetSlot = async (number: number): Promise<boolean> => {
    const slot = below(parent, 'slot', String(number));
    const found = await executor.inspect(slot).catch((error: unknown) => {
      // Its step stays, since nothing else has the name.
      if (isRefusal(error) && error.code === 'IDEMPOTENCY_RECORD_UNREADABLE') {
        return { value: null };
      }
      throw error;
    });
    if (typeof found?.value === 'string') await gateway.delete(below(parent, 'step', found.value));
    return found !== undefined && gateway.delete(slot);
  };
  for (let first = 0; ; first += INDEX_PAGE) {
    const page = Array.from({ length: INDEX_PAGE }, (_, offset) => forgetSlot(first + offset));
    if (!(await Promise.all(page)).includes(true)) return first > 0;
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
  };
}
