import { AsyncLocalStorage } from 'node:async_hooks';
import { createIdempotency } from 'nestjs-idempotency/core';
import { outcomeOf } from '../../support/instances.js';
import type { Transaction } from './database.js';
import type { Dice } from './dice.js';
import type { History, Try } from './history.js';
import type { Connection } from './network.js';
import { never, Timers, wait } from './timers.js';

export const LEASE = 1000;
export const STORE_TIMEOUT = 200;
const OPTIONS = { lease: LEASE, storeTimeout: STORE_TIMEOUT, logger: { warn() {}, error() {} } };

/** With `transactions`, the work of the other keys still has none, though its steps may. */
const TRANSACTIONAL_KEYS = ['retry-1', 'retry-2', 'reject-1'];

const callersTransaction = new AsyncLocalStorage<Transaction>();

export interface Workload {
  /** Two steps in a row, and then three at once. */
  steps?: boolean;
  /** Opened by the library, by the caller, or by the work for `completeIn`. Some steps are transactional. */
  transactions?: boolean;
  /** Steps with undos, an event after the commit, and an operator. It needs `transactions`. */
  checkouts?: boolean;
}

/** One instance of an app, which writes what its calls and steps do into the history. */
export class App {
  readonly timers = new Timers();
  readonly service;

  constructor(
    readonly connection: Connection,
    private readonly workload: Workload,
    protected readonly history: History,
    protected readonly dice: Dice,
  ) {
    const transactions = workload.transactions && {
      current: () => callersTransaction.getStore(),
      ...(dice.odds(0.5) && { run: (work) => connection.transaction(work) }),
    };
    const options = { store: connection.store, ...OPTIONS, ...(transactions && { transactions }) };
    this.service = this.timers.own(() => createIdempotency(options));
  }

  call(key: string, fingerprint: string): Try {
    const { history, connection } = this;
    const call: Try = {
      id: `result ${history.calls.length}`,
      key,
      fingerprint,
      connection,
      isTransactional: this.isTransactional(key),
      askedAt: history.now(),
    };
    history.calls.push(call);
    const execute = () => this.execute(call);
    const outcome = this.timers.own(() => outcomeOf(connection.pause?.then(execute) ?? execute()));
    void outcome.then((answer) => this.answer(call, answer));
    return call;
  }

  /** The process is gone, with its timers and its connections. */
  exit() {
    this.connection.close();
    this.timers.clear();
  }

  /** The process stands still, as in a long garbage collection. */
  async pause(milliseconds: number) {
    const { connection, timers } = this;
    if (connection.pause) return;
    connection.wakeTime = Date.now() + milliseconds;
    await (connection.pause = timers.pause = wait(milliseconds));
    connection.pause = timers.pause = undefined;
  }

  protected isTransactional(key: string) {
    return Boolean(this.workload.transactions) && TRANSACTIONAL_KEYS.includes(key);
  }

  protected optionsFor({ key }: Try): object {
    return { process: 'default', onAbandoned: key.split('-')[0] };
  }

  /** What the work does after its steps. */
  protected finish(call: Try, _attempt, tx?: Transaction): Promise<string> {
    return this.act(call, tx, this.workload.steps ? [0, 50, 1200] : [0, 50, 700, 2500], 0.4);
  }

  private execute(call: Try): Promise<string> {
    const options = {
      ...this.optionsFor(call),
      fingerprint: call.fingerprint,
      onConflict: this.dice.pick(['wait', 'reject']),
    };
    const execute = (finish: (attempt) => Promise<string>, more = {}) => {
      const work = async (attempt) => {
        Object.assign(call, { startedAt: this.history.now(), isTakeover: attempt.takeover });
        if (this.workload.steps || this.workload.checkouts) await this.takeSteps(call, attempt);
        return finish(attempt);
      };
      return this.service.execute(call.key, work, { ...options, ...more });
    };
    const act = (attempt) => this.finish(call, attempt, attempt.tx);
    if (!call.isTransactional) return execute(act);

    const inTransactionOf = {
      library: () => execute(act, { transactional: true }),
      caller: () => this.inCallersTransaction(call, () => execute(act)),
      work: () =>
        execute((attempt) =>
          this.connection.transaction(async (tx) => {
            const result = await this.finish(call, attempt, tx);
            if (result !== call.id) return result;
            await attempt.completeIn(tx, result);
            await this.commitOrNot();
            return call.id;
          }),
        ),
    };
    return inTransactionOf[this.dice.pick(['library', 'library', 'caller', 'work'])]();
  }

  private inCallersTransaction(call: Try, execute: () => Promise<string>) {
    return this.connection.transaction(async (tx) => {
      const result = await callersTransaction.run(tx, execute);
      // A replay is true whatever becomes of this transaction.
      if (result !== call.id) this.answer(call, result);
      else await this.commitOrNot();
      return result;
    });
  }

  /** The app goes on after the record is written, and may still change its mind. */
  private async commitOrNot() {
    await this.spend(this.dice.pick([0, 0, 50, 1500]));
    if (this.dice.odds(0.3)) throw new Error('rolled back');
  }

  protected async takeSteps(call: Try, attempt) {
    const { transactions = false } = this.workload;
    await this.step(call, attempt, 'reserve', transactions);
    await this.step(call, attempt, 'charge', false);
    // When one of these fails, the others outlive their attempt.
    await Promise.all([
      this.step(call, attempt, 'mail', false),
      this.step(call, attempt, 'book', transactions),
      this.step(call, attempt, 'ship', transactions),
    ]);
  }

  protected newStep(call: Try, name: string, isTransactional: boolean) {
    const { history, connection } = this;
    const step: Try = {
      id: `value ${history.steps.length}`,
      key: `${call.key}:step:${name}`,
      fingerprint: call.fingerprint,
      connection,
      isTransactional,
      askedAt: history.now(),
    };
    history.steps.push(step);
    return step;
  }

  private async step(call: Try, attempt, name: string, transactional: boolean) {
    const step = this.newStep(call, name, transactional);
    step.isProvisional = transactional && attempt.tx !== undefined;
    const work = (tx) => {
      step.startedAt = this.history.now();
      return this.act(step, transactional ? tx : undefined, [0, 0, 50, 300, 1200], 0.12);
    };
    const value = attempt.step(name, work, { transactional });
    this.answer(step, await outcomeOf(value));
    return value;
  }

  /** Takes its time, and then fails or has its effect. */
  protected async act(
    work: Try,
    tx: Transaction | undefined,
    durations: number[],
    failures: number,
  ) {
    await this.spend(this.dice.pick(durations));
    if (this.dice.odds(failures)) throw new Error('declined');
    if (tx) {
      tx.requireOpen();
      tx.writes.push(work);
    } else work.succeededAt = this.history.now();
    return work.id;
  }

  /** The app's own code stands still with its instance, and ends with it. */
  protected async spend(milliseconds: number) {
    await wait(milliseconds);
    await this.connection.pause;
    if (this.connection.isClosed) await never();
  }

  protected answer(work: Try, answer) {
    if (this.connection.isClosed || work.answer) return;
    Object.assign(work, { answer, answeredAt: this.history.now() });
  }
}
