import { sleep } from '../../support/clock.js';
import { STORE_METHODS } from '../../support/tools.js';

const never = () => new Promise<never>(() => undefined);
const broken = () => Promise.reject(new Error('The connection broke.'));

/** What can become of one call. `late` is longer than `storeTimeout`, and may be longer than the lease. */
const MISHAPS = [
  (_act, _late) => broken(),
  (_act, _late) => never(),
  (act, _late) => act().then(broken),
  (act, _late) => act().then(never),
  (act, late) => sleep(late).then(act),
  (act, late) => act().then((reply) => sleep(late).then(() => reply)),
];

/** One instance's connection to the store. */
export class Connection {
  /** The share of calls that are lost or late, or whose replies are. */
  mishaps = 0;
  isDead = false;
  outage?: { kind: 'cut' | 'frozen'; end: Promise<unknown> };
  readonly store;

  constructor(store, random: () => number) {
    const carry = async (act) => {
      if (this.isDead) return never();
      if (this.outage?.kind === 'cut') return broken();
      await this.outage?.end;
      if (random() >= this.mishaps) return random() < 0.5 ? act() : sleep(random() * 20).then(act);
      return MISHAPS[Math.floor(random() * MISHAPS.length)](act, 250 + random() * 2000);
    };
    const method =
      (name) =>
      (...args) =>
        carry(() => store[name](...args)).finally(() => this.isDead && never());
    this.store = Object.fromEntries(STORE_METHODS.map((name) => [name, method(name)]));
  }
}
