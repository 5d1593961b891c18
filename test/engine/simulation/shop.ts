import { outcomeOf } from '../../support/instances.js';
import { App, LEASE } from './app.js';
import type { Transaction } from './database.js';
import type { FollowUpRun, Repair, Try } from './history.js';
import { never, wait } from './timers.js';

export const UNDO_AFTER = 3000;
export const TTL = 300_000;

/** `ship` has a point of no return, and `both` takes its first two steps side by side. */
export const CHECKOUTS = ['pay-1', 'pay-2', 'pay-3', 'pay-4', 'ship-1', 'ship-2', 'both-1'];

const ADDRESS = { process: 'default', scope: 'customer' };
const UNDOS = { reserve: 'release', charge: 'refund', fallback: 'refund' };

/** An instance whose work is a checkout, with its follow-ups and its operator. */
export class Shop extends App {
  /** Such an instance has no follow-ups, and takes the same steps with no `undo`. */
  private isOlder = true;

  constructor(...parts: ConstructorParameters<typeof App>) {
    super(...parts);
    // Only a route records a failure. This gives a value the head that a route's would have.
    const { values } = this.service.runtime;
    const toRecord = values.toRecord.bind(values);
    values.toRecord = (call, value, type) => ({
      ...toRecord(call, value, type),
      ...(value === 'sold out' && { head: { status: 409, headers: {} } }),
    });
  }

  registerFollowUps() {
    this.isOlder = false;
    for (const name of ['release', 'refund', 'paid']) {
      this.timers.own(() => this.service.followUp(name, (given) => this.followUp(name, given)));
    }
  }

  /** An operator meddles with a key, at any moment. */
  repair(key: string) {
    const { dice, service, history, connection } = this;
    const id = `by hand ${history.repairs.length}.`;
    const keepSteps = dice.odds(0.4);
    const ifState = dice.pick([undefined, undefined, 'abandoned', 'failed', 'completed']);
    const actions = {
      book: () => service.resolve(key, { value: id }, ADDRESS),
      cancel: () => service.resolve(key, { response: { status: 409, body: id } }, ADDRESS),
      forget: () => service.forget(key, { ...ADDRESS, keepSteps, ifState }),
      erase: () => service.erase({ scope: ADDRESS.scope }),
    };
    const kind = dice.pick(['book', 'cancel', 'forget', 'forget', 'forget', 'erase'] as const);
    const repair: Repair = { id, key, kind, keepSteps, ifState, askedAt: history.now() };
    history.repairs.push(repair);
    const start = async () => {
      await connection.pause;
      repair.answer = await outcomeOf(actions[kind]());
    };
    void this.timers.own(start);
  }

  protected override optionsFor() {
    return { ...ADDRESS, onAbandoned: 'retry', undoAfter: UNDO_AFTER, ttl: `${TTL}ms` };
  }

  protected override isTransactional() {
    return true;
  }

  protected override async takeSteps(call: Try, attempt) {
    call.isOlder = this.isOlder;
    call.received = [];
    const step = (name: string) => this.takeStep(call, attempt, name);
    const pay = () =>
      step('charge').catch((error) => {
        if (error.message !== 'timed out' || this.dice.odds(0.4)) throw error;
        return step('fallback');
      });
    if (call.key.startsWith('both')) await Promise.all([step('reserve'), pay()]);
    else await step('reserve').then(pay);
    if (call.key.startsWith('ship')) await step('ship');
  }

  protected override async finish(call: Try, attempt, tx: Transaction) {
    if (this.dice.odds(0.15)) return 'sold out';
    const result = await this.act(call, tx, [0, 50, 700], 0.5);
    if (!this.isOlder) await attempt.afterCommit('paid', call.id);
    return result;
  }

  private async takeStep(call: Try, attempt, name: string) {
    const { history, connection, isOlder } = this;
    const step = this.newStep(call, name, name === 'reserve');
    Object.assign(step, { isOlder, derivedKey: attempt.deriveKey(name) });
    const work = (tx) => {
      Object.assign(step, { startedAt: history.now(), startTime: Date.now() });
      step.isMisled = connection.misledTime === Date.now();
      return step.isTransactional ? this.act(step, tx, [0, 0, 50], 0.1) : this.askProvider(step);
    };
    const undo = isOlder ? undefined : UNDOS[name];
    const value = attempt.step(name, work, { transactional: step.isTransactional, undo });
    this.answer(step, await outcomeOf(value));
    await value;
    call.received!.push(step.key);
  }

  /** The effect may land after the app has given up on it, or has died. A rare one outlasts `undoAfter`. */
  private async askProvider(step: Try) {
    const { dice, history } = this;
    const timesOut = dice.odds(0.3);
    const delay = dice.pick(timesOut ? [0, 700, 1500] : [0, 0, 50, 300, 1200, UNDO_AFTER * 3]);
    step.isSlow = delay > UNDO_AFTER;
    const isLost = timesOut && dice.odds(0.3);
    void wait(delay).then(() => isLost || (step.succeededAt = history.now()));
    await this.spend(timesOut ? 300 : delay);
    if (timesOut) throw new Error('timed out');
    return step.id;
  }

  /** It may throw before its effect, or after it. */
  private async followUp(name: string, { key, stepKey, data }) {
    const { history, connection, dice } = this;
    if (connection.isClosed) await never();
    const isEvent = name === 'paid';
    const follows = isEvent
      ? history.calls.find(({ id }) => id === data)
      : history.steps.find(({ derivedKey }) => derivedKey === stepKey);
    const run: FollowUpRun = {
      key: follows!.key,
      isEvent,
      givenKey: key,
      data,
      connection,
      startedAt: history.now(),
      startTime: Date.now(),
      isBesideAnother: history.followUps.some(
        (other) => other.givenKey === key && !other.hasEnded && !this.mayHaveLostLease(other),
      ),
    };
    history.followUps.push(run);
    const fails = connection.failingFollowUps > dice.random();
    if (!fails || dice.odds(0.5)) run.succeededAt = history.now();
    await this.spend(dice.pick([0, 0, 50, 300, 2500]));
    run.hasEnded = true;
    if (fails) throw new Error('refused');
  }

  /** A follow-up starts with half of its lease left, at least. */
  private mayHaveLostLease({ connection, startTime }: FollowUpRun) {
    const isCutOff = connection.troubleTime >= startTime && Date.now() >= startTime + LEASE / 2;
    const isPaused = connection.wakeTime >= startTime || this.connection.wakeTime === Date.now();
    return connection.isClosed || isCutOff || isPaused;
  }
}
