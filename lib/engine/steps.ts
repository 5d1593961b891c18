import type { Values } from '../codecs/values.js';
import { refuse } from '../errors.js';
import type { StepRow } from '../follow-ups/attempt-follow-ups.js';
import type { OutboxRow } from '../follow-ups/outbox.js';
import { subKeyOf } from '../identity/store-key.js';
import { untilLapse } from '../time.js';
import { undeclaredTransaction } from '../transactions/attempt-transaction.js';
import { isCommitConfirmed } from '../transactions/commit-status.js';
import type { Recorder, Transactions } from '../transactions/transactions.js';
import type { StepFunction, StepOptions } from './attempt.js';
import { refuseObservable, type Call } from './call.js';
import type { ClaimWriter } from './claim-writer.js';
import type { HeldClaim } from './held-claim.js';
import type { Enclosure } from './enclosure.js';
import type { Execution, ExecutionParts } from './execution.js';
import { valueFormat, type Operation, type RunResult } from './operation.js';
import type { Shutdown } from './shutdown.js';
import { newClaim, type CommitStatus } from './store.js';
import type { StoreClient } from './store-client.js';

interface StepParts extends Pick<ExecutionParts, 'crashes'> {
  readonly store: StoreClient;
  readonly values: Values;
  readonly transactions: Transactions;
  readonly shutdown: Shutdown;
  readonly runOnce: (call: Call, operation: Operation) => Promise<RunResult<unknown[]>>;
}

/** The call of a step, or of a numbered slot of the index, which holds a step's name. */
export function stepCall(parent: Call, kind: 'step' | 'slot', name: string): Call {
  const { policy } = parent;
  return {
    ...parent,
    storeKey: subKeyOf(parent.storeKey, kind, name),
    policy: {
      ...policy,
      onConflict: 'wait',
      // A dead attempt's step can outlast that attempt's own lease by up to one lease.
      wait: untilLapse(policy.lease),
      // An earlier attempt may have run the step, so it never runs unprotected.
      onStoreError: 'reject',
    },
    isStep: true,
    enclosure: undefined,
    pause: undefined,
    parentKey: parent.storeKey,
    step: kind === 'step' ? name : undefined,
    owner: kind === 'step' ? parent.owner : undefined,
  };
}

/**
 * The steps of one attempt. Each is a call of its own below the attempt's key, with the same fingerprint.
 * Not every store can list keys, so a step first writes its name into an index of numbered slots.
 */
export class Steps {
  /** What the slots hold, from the first on. One that holds no name is skipped. */
  private readonly indexed: (string | undefined)[] = [];
  private readonly unindexed = new Set<string>();
  private indexing?: Promise<unknown>;
  /** An earlier attempt has written to the index. */
  private isResuming = false;
  private readonly unstored = new Map<string, Promise<unknown>>();

  constructor(
    private readonly parts: StepParts,
    private readonly execution: Execution,
  ) {}

  async run<T>(name: string, given: StepFunction<T>, options: StepOptions): Promise<T> {
    const { transactions, shutdown, crashes } = this.parts;
    const { held, transaction, followUps } = this.execution;
    const { type, transactional } = options;
    const fn: StepFunction<T> = followUps
      ? (...tx): T | Promise<T> => followUps.enter(() => given(...tx), { ...options, name })
      : given;
    const tx = transactional === false ? undefined : transaction.innermost();
    if (!held) return this.runUnclaimed(name, fn, options, tx);

    const transact = (recorder?: Recorder<T>): Promise<T> =>
      transactions.run(tx, { run: (own) => fn(own as never), recorder });
    const call = stepCall(held.call, 'step', name);
    const pass: Step['pass'] = (point, own) =>
      crashes.at?.(`${point} of the step ${JSON.stringify(name)}`, held, own);
    // It may outlive its attempt, as when one beside it has failed.
    shutdown.waitFor(call);
    try {
      if (!transactional && tx !== undefined) {
        throw undeclaredTransaction(`A step of ${held.call.origin.process}`);
      }
      const row = followUps && (await followUps.beginStep(name, options));
      const step = { held, name, type, call, row, pass };
      const isWatched = transactional && !transaction.holdsRecord(tx);
      const watched = isWatched ? transactions.watch(tx) : undefined;
      const joins = transactional && (!watched || (await watched.canJoin(false)));
      const value = await (joins
        ? this.runInTransaction(step, transact)
        : this.runClaimed(step, transactional ? transact : fn, watched?.enclosure));
      pass('after the record');
      if (row) await row.receive(value);
      return value;
    } finally {
      shutdown.stopWaitingFor(call);
    }
  }

  /** Nothing is stored of such a step, but for the row that its follow-ups may need. */
  private async runUnclaimed<T>(
    name: string,
    fn: StepFunction<T>,
    options: StepOptions,
    tx: unknown,
  ): Promise<T> {
    const { transactional, undo } = options;
    const { keyless } = this.execution;
    const needsRow = keyless && (undo !== undefined || keyless.hasUndos);
    if (needsRow && transactional === undefined && tx !== undefined) {
      throw undeclaredTransaction(`The step ${JSON.stringify(name)}`);
    }
    const row = needsRow ? await keyless.beginStep(name, options) : undefined;
    const runElsewhere = async (): Promise<T> => {
      if (row) await row.start();
      const result = await (fn as () => T | Promise<T>)();
      await row?.end(result);
      return result;
    };
    const run = async (own: unknown): Promise<T> => {
      const result = await fn(own as never);
      if (row) await keyless?.writeStepIn(own, row.toCommit(result));
      return result;
    };
    let value: T;
    if (transactional === false) value = await this.runUnstored(name, runElsewhere);
    // One that has not said may write in the transaction, and so must run again with it.
    else value = await (transactional ? this.parts.transactions.run(tx, { run }) : runElsewhere());
    await row?.receive(value);
    return value;
  }

  /** With no key, the attempt itself remembers a step, in case its transaction runs again. The step may not have ended by then. */
  private runUnstored<T>(name: string, fn: () => T | Promise<T>): Promise<T> {
    const run = async (): Promise<T> => fn();
    const result = this.unstored.get(name)?.catch(run) ?? run();
    this.unstored.set(name, result);
    return result as Promise<T>;
  }

  private async runClaimed<T>(
    step: Step,
    fn: () => T | Promise<T>,
    enclosure?: Enclosure,
  ): Promise<T> {
    const { values, runOnce } = this.parts;
    const { held, name, type, call, row, pass } = step;
    let saving: Promise<void> | undefined;
    const running = runOnce(call, {
      name,
      settings: { type },
      format: {
        ...valueFormat(values, type),
        // No retry could go on without the value, so one that cannot be kept fails the very first run.
        toRecord: ([result]) => values.encode(call, result, type),
      },
      beforeClaim: (writer) => this.indexWithClaim(step, writer),
      async run(execution): Promise<unknown[]> {
        if (enclosure) execution.encloseIn(enclosure);
        // If the row is written, `start` makes this check, and takes the row back.
        if (!row?.isInserted()) await refuseIfCompletedElsewhere(held);
        await row?.start();
        pass('before the effect', execution.held);
        const result = refuseObservable(call, await fn());
        pass('after the effect', execution.held);
        // Not awaited yet, so that it shares a round trip with the step's record.
        saving = row?.end(result);
        return [result];
      },
    });
    return (await running.finally(() => saving)).value[0] as T;
  }

  /**
   * Such a step makes no claim, which a transaction that began earlier might not see. Its record is
   * simply inserted, so of two attempts that both run it, only one can commit.
   */
  private async runInTransaction<T>(
    { held, name, type, call, row, pass }: Step,
    transact: (recorder: Recorder<T>) => Promise<T>,
  ): Promise<T> {
    const { store, values } = this.parts;
    const claim = newClaim(call);
    const insert = store.prepareInsertIn(call, claim);
    await this.index(held.call, name);
    const entry = await store.get(call);
    const record = entry?.state === 'completed' ? store.readForRetry(call, entry) : undefined;
    if (record?.kind === 'done') throw refuse.outcomeUnknown();
    if (record) return valueFormat(values, type).fromRecord(record, call)[0] as T;

    await refuseIfCompletedElsewhere(held);
    pass('before the effect');
    return transact({
      lease: held.lease,
      retryAfter: call.policy.retryAfter,
      async write(tx, value): Promise<void> {
        pass('after the effect');
        // Again, since `resolve` cannot see a step that has no claim, and so does not wait for it.
        await refuseIfCompletedElsewhere(held);
        const result = values.encode(call, refuseObservable(call, value), type);
        if (!(await insert(tx, store.fit(call, result), row && [row.toCommit(value)]))) {
          throw refuse.claimLost(call.policy.retryAfter);
        }
      },
      // On a completed key, a renewal only says whose record it is.
      async commitStatus(): Promise<CommitStatus> {
        const isOurs =
          isCommitConfirmed(claim) || (await store.renew(call, claim).catch(() => undefined));
        if (isOurs === undefined) return 'open';
        return isOurs ? 'committed' : 'lost';
      },
    });
  }

  /** Where the store can, the slot of a new step shares a commit with its claim and its row. True if that has won the claim. */
  private async indexWithClaim({ held, name, row }: Step, writer: ClaimWriter): Promise<boolean> {
    const { store, values } = this.parts;
    let isClaimed = false;
    const start = async (first?: OutboxRow): Promise<boolean> => {
      const slot = stepCall(held.call, 'slot', String(this.indexed.length));
      const made = await writer.startStep({
        slot,
        record: values.encodeStepName(name),
        row: first,
      });
      if (made.slot) this.noteIndexed(name);
      else this.isResuming = true;
      isClaimed = made.claim;
      return made.row;
    };
    const isNew = !this.isResuming && !this.indexed.includes(name);
    if (store.canStartSteps && isNew && !this.indexing) {
      await this.whileIndexing(row ? row.insertWith(start) : start());
    }
    await this.index(held.call, name);
    return isClaimed;
  }

  /** Parallel steps share rounds of writes, so any number of them take a few round trips. */
  private async index(parent: Call, name: string): Promise<void> {
    if (!this.indexed.includes(name)) this.unindexed.add(name);
    while (this.unindexed.has(name)) {
      await (this.indexing ?? this.whileIndexing(this.fillSlots(parent)));
    }
  }

  private whileIndexing(round: Promise<unknown>): Promise<unknown> {
    return (this.indexing = round.finally(() => (this.indexing = undefined)));
  }

  private async fillSlots(parent: Call): Promise<void> {
    const first = this.indexed.length;
    // The first slot refuses a retry with another fingerprint, which must then have written nothing.
    const names = [...this.unindexed].slice(0, first === 0 ? 1 : undefined);
    const held = await Promise.all(
      names.map((name, at) => this.fillSlot(parent, first + at, name)),
    );
    for (const name of held) this.noteIndexed(name);
  }

  private noteIndexed(name: string | undefined): void {
    this.indexed.push(name);
    if (name !== undefined) this.unindexed.delete(name);
  }

  /** Writes `name` if the slot is free. Gives the name that the slot holds, if any. */
  private async fillSlot(parent: Call, number: number, name: string): Promise<string | undefined> {
    const { store, values } = this.parts;
    const slot = stepCall(parent, 'slot', String(number));
    // A store completes an absent key for any claim, so one write is enough.
    if (await store.complete(slot, newClaim(slot), values.encodeStepName(name))) return name;
    const entry = await store.get(slot);
    const record = entry && store.readForRetry(slot, entry);
    return record && values.decodeStepName(record);
  }
}

interface Step extends Pick<StepOptions, 'type'> {
  /** Of the step's attempt. */
  readonly held: HeldClaim;
  readonly name: string;
  readonly call: Call;
  readonly row?: StepRow;
  /** Tells `crashTest` of a point that the step has reached, with the step's own claim if it holds one. */
  readonly pass: (point: string, own?: HeldClaim) => void;
}

/** Only for a step that has no record. A finished one replays, whoever has completed the key. */
async function refuseIfCompletedElsewhere(held: HeldClaim): Promise<void> {
  if (await held.isCompletedElsewhere()) throw refuse.claimLost(held.call.policy.retryAfter);
}
