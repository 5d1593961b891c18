import type { Call } from './call.js';
import { isRefusal, refuse, saysTryAgain } from '../errors.js';
import type { Enclosure } from './enclosure.js';
import { claimFor } from './engine.js';
import { DONE } from './record.js';
import type { Run } from './run.js';
import { below } from './step-call.js';
import type { StoreGateway } from './store-gateway.js';
import type { Recorder } from './transactor.js';
import type { Class } from '../codecs/codec.js';
import type { Values } from '../codecs/values.js';
import { refuseObservable, valueWork, type Outcome, type Perform, type Work } from './work.js';

/**
 * A step is a call of its own below its attempt's key, with the same fingerprint. Not every store can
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
    private readonly attempt: Pick<Run, 'call' | 'refuseIfCompletedElsewhere'>,
  ) {}

  async run<T>(
    name: string,
    fn: () => T | Promise<T>,
    type?: Class,
    enclosure?: Enclosure,
  ): Promise<T> {
    await this.enter(name);
    const start: Work<T>['run'] = (attempt) => {
      if (enclosure) attempt.encloseIn(enclosure);
      return this.start(fn);
    };
    const work: Work<T> = {
      ...valueWork(this.values, start, { type }),
      outcomeOf: (value, step) => this.outcomeOf(value, step, type),
    };
    return (await this.perform(below(this.attempt.call, 'step', name), work)).value;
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
    const { gateway, attempt } = this;
    const step = below(this.attempt.call, 'step', name);
    const insert = gateway.inserterFor(step, claimFor(step));
    const work = valueWork(this.values, () => transact(recorder), { type });
    const recorder: Recorder<T> = {
      signal,
      retryAfter: step.policy.retryAfter,
      async write(tx, value): Promise<void> {
        // Again, since `resolve` cannot see a step that has no claim, and so does not wait for it.
        await attempt.refuseIfCompletedElsewhere();
        refuseObservable(step, value);
        const record = work.earlyRecordOf(value, step);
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
    if (entry?.state !== 'completed') return this.start(() => transact(recorder));
    if (!gateway.isSameRequest(step, entry)) throw refuse.reused();
    const record = gateway.readAsRetry(step, entry);
    if (record.kind === 'done') throw refuse.outcomeUnknown();
    return work.replay(record, step);
  }

  /** No retry could go on without the value, so one that cannot be kept fails the very first run. */
  private outcomeOf(value: unknown, step: Call, type?: Class): Outcome {
    refuseObservable(step, value);
    if (saysTryAgain(value)) return {};
    try {
      return { record: this.values.encode(step, value, type) };
    } catch (error) {
      return { record: DONE, error: error as Error };
    }
  }

  /** One at a time, or parallel steps would contend for a slot. */
  private enter(name: string): Promise<void> {
    const index = (): Promise<void> => this.index(name);
    return (this.indexing = this.indexing ? this.indexing.then(index, index) : index());
  }

  /** Only for a step that has no record. A finished one replays, whoever has completed the key. */
  private async start<T>(fn: () => T | Promise<T>): Promise<T> {
    await this.attempt.refuseIfCompletedElsewhere();
    return fn();
  }

  private async index(name: string): Promise<void> {
    const names = (this.names ??= []);
    while (!names.includes(name)) {
      const slot = below(this.attempt.call, 'slot', String(names.length));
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
      // The slot was stored as "done", with no name. The step's own record still guards the step.
      if (isRefusal(error) && error.code === 'IDEMPOTENCY_OUTCOME_UNKNOWN') return undefined;
      throw error;
    }
  }
}
