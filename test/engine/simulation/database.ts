import { MemoryStore } from 'nestjs-idempotency';
import type { OutboxRow } from '../../../lib/follow-ups/outbox.js';
import type { History, Try } from './history.js';
import { OutboxTable } from './outbox.js';
import { outside, wait } from './timers.js';

/** How long a statement waits for another transaction's row. It also ends a deadlock. */
const LOCK_TIMEOUT = 1000;

/** A transaction as the server has it. */
export class Transaction {
  /** As on PostgreSQL, one that has `failed` has given up its locks, and can only roll back. */
  state: 'open' | 'failed' | 'ended' = 'open';
  /** Once its connection has broken, the app can send nothing more in it. */
  isCutOff = false;
  /** The app's own rows. */
  readonly writes: Try[] = [];
  /** The records that it has written, whose keys are locked until it ends. */
  readonly records = new Map<string, { claim; record: Buffer }>();
  /** What it has inserted into the outbox. */
  readonly rows: OutboxRow[] = [];

  requireOpen() {
    if (this.state !== 'open') throw new Error(`The transaction has ${this.state}.`);
  }
}

/** The memory store with transactions on top, which lock rows as PostgresStore's do. */
export class Database {
  readonly outbox = new OutboxTable();
  private readonly memory = new MemoryStore();
  private readonly rows = new Map<string, { token: string; isCompleted: boolean }>();
  private readonly locks = new Map<string, Transaction>();
  private lastStatement: Promise<unknown> = Promise.resolve();

  constructor(private readonly history: History) {}

  claim(key, claim) {
    return this.atomically(() => this.grant(key, claim));
  }

  startStep({ slot, key, claim, row }) {
    const isTaken = async (each) => this.locks.has(each) || !!(await this.memory.get(each));
    return this.atomically(async () => {
      if (await isTaken(slot.key)) return 0;
      await this.write(slot.key, slot.claim, slot.record);
      if (await isTaken(key)) return 1;
      await this.grant(key, claim);
      return row && (await this.outbox.insert(row)) ? 3 : 2;
    });
  }

  renew(key, claim) {
    return this.atomically(() => this.memory.renew(key, claim));
  }

  complete(key, claim, record) {
    return this.atomically(() => {
      this.refuseIfLocked(key, claim);
      return this.write(key, claim, record);
    });
  }

  release(key, claim) {
    return this.atomically(async () => {
      this.refuseIfLocked(key, claim);
      await this.memory.release(key, claim);
      if (this.isOwnedBy(key, claim) && !this.isCompleted(key)) this.rows.delete(key);
    });
  }

  get(key) {
    return this.atomically(() => this.memory.get(key));
  }

  async delete(key) {
    while (this.locks.has(key)) await wait(100);
    return this.atomically(async () => (await this.memory.delete(key)) && this.noteRemoval(key));
  }

  deleteIf(key, state, token) {
    return this.atomically(
      async () =>
        !this.locks.has(key) &&
        (await this.memory.deleteIf(key, state, token)) &&
        this.noteRemoval(key),
    );
  }

  replaceRecord(key, old, change) {
    return this.atomically(async () => {
      if (this.locks.has(key) || !(await this.memory.replaceRecord(key, old, change))) return false;
      return this.noteRecord(key, change.token ?? this.rows.get(key)!.token, change.record);
    });
  }

  timeLeft(key) {
    return this.atomically(() => this.memory.timeLeft(key));
  }

  /** The first page holds them all. */
  keys(prefix) {
    return this.atomically(async () => (await this.memory.list(prefix).next()).value);
  }

  inOutbox(method: string, ...args) {
    return this.atomically(() => this.outbox[method](...args));
  }

  completeIn(tx: Transaction, key, claim, ...written) {
    return this.atomically(() =>
      this.writeIn(tx, this.isOwnedBy(key, claim), key, claim, ...written),
    );
  }

  async insertIn(tx: Transaction, key, claim, ...written) {
    for (let waited = 0; waited < LOCK_TIMEOUT; waited += 100) {
      const isWritten = await this.atomically(async () => {
        if ((this.locks.get(key) ?? tx) !== tx) return undefined;
        const isFree = (await this.memory.get(key))?.state !== 'completed';
        return this.writeIn(tx, isFree, key, claim, ...written);
      });
      if (isWritten !== undefined) return isWritten;
      await wait(100);
    }
    await this.abortTransaction(tx);
    throw new Error('The row stayed locked.');
  }

  commitStatus(key, claim) {
    return this.atomically(() => {
      if (!this.isOwnedBy(key, claim)) return 'lost';
      if (this.isCompleted(key)) return 'committed';
      return this.locks.has(key) ? 'open' : 'rolled back';
    });
  }

  checkTransaction(tx: Transaction) {
    return this.atomically(() => tx.requireOpen());
  }

  canJoin(tx: Transaction) {
    return this.atomically(() => tx.state === 'open');
  }

  abortTransaction(tx: Transaction) {
    return this.atomically(() => this.leave(tx, 'failed'));
  }

  commit(tx: Transaction) {
    return this.atomically(async () => {
      tx.requireOpen();
      for (const [key, { claim, record }] of tx.records) await this.write(key, claim, record);
      for (const row of tx.rows) await this.outbox.insert(row);
      for (const work of tx.writes) work.succeededAt = this.history.now();
      this.leave(tx, 'ended');
    });
  }

  rollBack(tx: Transaction) {
    return this.atomically(() => this.leave(tx, 'ended'));
  }

  /** How many unfinished keys have one of these tokens. */
  countClaims(tokens: Set<string>) {
    // The boot's own key blocks nobody, so it is left to expire if its release is lost.
    return [...this.rows].filter(
      ([key, row]) => !key.startsWith('rehearsal:') && !row.isCompleted && tokens.has(row.token),
    ).length;
  }

  private async grant(key, claim) {
    const entry = this.locks.has(key) && (await this.memory.get(key));
    if (entry) return claim.mayTakeOver ? { ...entry, state: 'running' } : entry;
    const found = await this.memory.claim(key, claim);
    if (found.state === 'acquired') {
      this.rows.set(key, { token: claim.token, isCompleted: false });
      this.history.grants.push({ key: withoutProcess(key), at: this.history.now() });
    }
    return found;
  }

  private async write(key, claim, record) {
    if (!(await this.memory.complete(key, claim, record))) return false;
    return this.noteRecord(key, claim.token, record);
  }

  private noteRecord(key, token, record) {
    this.rows.set(key, { token, isCompleted: true });
    this.history.records.push({ key: withoutProcess(key), at: this.history.now(), record });
    return true;
  }

  private noteRemoval(key) {
    this.rows.delete(key);
    this.history.removals.push({ key, at: this.history.now() });
    return true;
  }

  /** A refused write makes its transaction fail. */
  private writeIn(tx: Transaction, isAllowed: boolean, key, claim, record?, rows = []) {
    tx.requireOpen();
    if (isAllowed) {
      this.locks.set(key, tx);
      tx.records.set(key, { claim, record });
      tx.rows.push(...rows);
    } else this.leave(tx, 'failed');
    return isAllowed;
  }

  private leave(tx: Transaction, state: 'failed' | 'ended') {
    if (tx.state === 'open') for (const key of tx.records.keys()) this.locks.delete(key);
    if (tx.state !== 'ended') tx.state = state;
  }

  private refuseIfLocked(key, claim) {
    if (this.locks.has(key) && this.isOwnedBy(key, claim)) throw new Error('The row is locked.');
  }

  private isOwnedBy(key, { token }) {
    return this.rows.get(key)?.token === token;
  }

  private isCompleted(key) {
    return this.rows.get(key)?.isCompleted ?? false;
  }

  private atomically<T>(statement: () => T | Promise<T>): Promise<T> {
    const answer = outside(() => this.lastStatement.then(statement));
    this.lastStatement = answer.catch(() => undefined);
    return answer;
  }
}

const withoutProcess = (storeKey: string) => storeKey.replace(':default:', '');
