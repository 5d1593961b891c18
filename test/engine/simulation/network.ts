import { STORE_METHODS } from '../../support/tools.js';
import { Transaction, type Database } from './database.js';
import { OUTBOX_METHODS } from './outbox.js';
import { never, wait } from './timers.js';

const broken = () => Promise.reject(new Error('The connection broke.'));

/** What can become of one call. `late` is longer than `storeTimeout`, and may be longer than the lease. */
const MISHAPS = [
  (_act, _late) => broken(),
  (_act, _late) => never(),
  (act, _late) => act().then(broken),
  (act, _late) => act().then(never),
  (act, late) => wait(late).then(act),
  (act, late) => act().then((reply) => wait(late).then(() => reply)),
];

/** The same inside a transaction, where nothing has a deadline, and so every call gets some answer. */
const TRANSACTION_MISHAPS = [
  (_act, _late) => broken(),
  (act, _late) => act().then(broken),
  (act, late) => wait(late).then(act),
  (act, late) => act().then((reply) => wait(late).then(() => reply)),
  // The app hears that a COMMIT has failed while it is still on its way.
  (act, late) => {
    void wait(late / 2).then(() => act().catch(() => undefined));
    return broken();
  },
];

/** One instance's connection to the store. */
export class Connection {
  /** The share of calls that are lost or late, or whose replies are. */
  mishaps = 0;
  /** The same for commits alone. */
  badCommits = 0;
  /** The share of its instance's follow-ups that throw. */
  failingFollowUps = 0;
  /** Whether its instance has died, or has shut down without its store. */
  isDead = false;
  /** Whether the store's own calls fail, while the app's transactions go on. */
  isClientClosed = false;
  /** Whether its instance has exited in any way. */
  isClosed = false;
  outage?: { kind: 'cut' | 'frozen'; end: Promise<unknown> };
  /** Set while its instance is paused, and so sends and hears nothing. */
  pause?: Promise<unknown>;
  /** By the clock: when the latest pause ends, when a call last went wrong, and when a renewal's yes last waited out a pause. */
  wakeTime = 0;
  troubleTime = 0;
  misledTime = 0;
  /** Calls that have been sent, and have had no answer. */
  unanswered = 0;
  readonly tokens = new Set<string>();
  readonly transactions = new Set<Transaction>();
  readonly store;

  /** `store` is the database's methods, which a test may have tampered with. */
  constructor(
    private readonly database: Database,
    store,
    private readonly random: () => number,
  ) {
    const send = (act) => (this.isClientClosed ? broken() : this.carry(act, this.mishaps, MISHAPS));
    const call = (name) => async (key, claim, record) => {
      if (name === 'claim') this.tokens.add(claim.token);
      let answeredAt = Infinity;
      const act = () => store[name](key, claim, record).finally(() => (answeredAt = Date.now()));
      const answer = await send(act);
      if (name === 'renew' && answer && answeredAt < this.wakeTime) this.misledTime = Date.now();
      return answer;
    };
    const direct =
      (name, ...first) =>
      (...args) =>
        send(() => database[name](...first, ...args));
    async function* list(prefix) {
      yield await direct('keys')(prefix);
    }
    const statement =
      (name) =>
      (tx, ...args) =>
        this.carryIn(tx, () => store[name](tx, ...args), this.mishaps / 4);
    const inTransaction = [
      'completeIn',
      'insertIn',
      'checkTransaction',
      'canJoin',
      'abortTransaction',
    ];
    this.store = Object.fromEntries([
      ...[...STORE_METHODS, 'commitStatus'].map((name) => [name, call(name)]),
      ...inTransaction.map((name) => [name, statement(name)]),
      ...['deleteIf', 'replaceRecord', 'timeLeft'].map((name) => [name, direct(name)]),
      ['list', list],
      ['startStep', (start) => (this.tokens.add(start.claim.token), direct('startStep')(start))],
      [
        'outbox',
        Object.fromEntries(OUTBOX_METHODS.map((name) => [name, direct('inOutbox', name)])),
      ],
      ['transaction', this.transaction],
      ['onShutdown', () => store.onShutdown?.()],
    ]);
  }

  readonly transaction = async <T>(work: (tx: Transaction) => Promise<T>, signal?: AbortSignal) => {
    const tx = new Transaction();
    const rollBack = () => this.database.rollBack(tx);
    const hangUp = () => this.drop(tx);
    this.transactions.add(tx);
    signal?.addEventListener('abort', hangUp);
    try {
      await this.carryIn(tx, async () => undefined, this.mishaps / 4);
      const result = await work(tx).catch(async (error) => {
        await this.carryIn(tx, rollBack, this.mishaps / 4).catch(() => undefined);
        throw error;
      });
      const share = Math.max(this.mishaps, this.badCommits);
      await this.carryIn(tx, () => this.database.commit(tx), share);
      return result;
    } finally {
      signal?.removeEventListener('abort', hangUp);
      this.transactions.delete(tx);
    }
  };

  close() {
    this.isClosed = true;
    for (const tx of this.transactions) this.drop(tx);
  }

  /** The server rolls back once it notices that the transaction's connection is gone. */
  private drop(tx: Transaction) {
    const delay = this.random() < 0.5 ? 0 : this.random() * 1500;
    void wait(delay).then(() => this.database.rollBack(tx));
  }

  private async carryIn(tx: Transaction, act, share: number) {
    try {
      if (tx.isCutOff) return await broken();
      return await this.carry(act, share, TRANSACTION_MISHAPS);
    } catch (error) {
      tx.isCutOff = true;
      this.drop(tx);
      throw error;
    }
  }

  private async carry(act, share: number, mishaps) {
    const { random } = this;
    if (this.isClosed) return never();
    const isMishap = random() < share;
    if (isMishap || this.outage) this.troubleTime = Date.now();
    if (this.outage?.kind === 'cut') return broken();
    this.unanswered++;
    try {
      await this.outage?.end;
      if (!isMishap) return await (random() < 0.5 ? act() : wait(random() * 20).then(act));
      return await mishaps[Math.floor(random() * mishaps.length)](act, 250 + random() * 2000);
    } finally {
      if (this.pause) await this.pause;
      this.unanswered--;
      if (this.isClosed) await never();
    }
  }
}
