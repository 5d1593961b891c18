import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { settlesWithin, startTimer } from '../time.js';
import type { TransactionBody } from './ambient.js';

/** Milliseconds for which a transaction may hold what is perhaps the pooler's last connection. */
const LEAST_PATIENCE = 200;
const MOST_PATIENCE = 1000;
/** A busy or distant pooler is slow, and yet not full. So the patience grows with the fastest of so many pings. */
const PINGS_KEPT = 4;
/** After a late ping, this share of the running transactions is the limit, for once or twice so many milliseconds. */
const LIMIT_SHARE = 3 / 4;
const LIMIT_TIME = 1000;
const FIRST_WIDTH = 2;
/** On a pool of one, no ping gets past. So after this many in a row, a process that has never run goes ahead alone. */
const TRIES_IF_UNKNOWN = 3;
const MAX_PROCESSES = 10_000;

type Verdict = 'started' | 'too many' | 'late';

const onStoreCall = new AsyncLocalStorage<() => void>();

/** Tells the transaction around the caller, if there is one, that its work waits for the store. */
export function noteStoreCall(): void {
  onStoreCall.getStore()?.();
}

/**
 * Keeps one of a pooler's connections free of transactions. If those of all instances held them all, the
 * store could record none of their steps, and none could end. Nobody tells us the pool's size. So work
 * that may need the store starts only once a ping has got past its open transaction. If none does in time,
 * the empty transaction is rolled back, and begins again later.
 */
export class Admission {
  /** For each process that has run: whether its work has ever waited for the store. */
  private readonly needsStore = new Map<string, boolean>();
  /**
   * How many may be on their way to a ping, which in the pooler queues behind all their BEGINs. It falls
   * to one when a ping is late, and grows with each that is not.
   */
  private width = FIRST_WIDTH;
  /** On those that are trying and those that are running. */
  private limit = Infinity;
  private trying = 0;
  private running = 0;
  /** Each with its process. */
  private readonly waiting = new Map<() => void, string>();
  private lateInARow = 0;
  private pingTimes: number[] = [];

  async run(
    process: string,
    begin: (body: TransactionBody) => Promise<unknown>,
    ping: () => Promise<unknown>,
    body: TransactionBody,
  ): Promise<void> {
    for (;;) {
      const endTurn =
        this.needsStore.get(process) === false ? undefined : await this.takeTurn(process);
      // The app's `run` may call `admitted` again, even after it has ended. The work starts in one round only.
      let verdict = undefined as Verdict | undefined;
      let isOver = false;
      // A BEGIN that is stuck must not keep the others from theirs.
      const stuck = endTurn && startTimer(MOST_PATIENCE, endTurn).unref();
      const admitted: TransactionBody = async (tx) => {
        clearTimeout(stuck);
        const next = verdict === 'started' ? verdict : await this.judge(process, ping);
        if (verdict !== 'started' && !isOver) verdict = next;
        if (verdict !== 'started') {
          throw new Error(
            'The pooler has no connection to spare, so this transaction will begin again. If calls get a 503, enlarge its pool.',
          );
        }
        const work = this.observe(process, () => body(tx));
        endTurn?.();
        return work;
      };
      try {
        const [ending] = await Promise.allSettled([begin(admitted)]);
        isOver = verdict === 'too many' || verdict === 'late';
        if (!isOver && ending.status === 'rejected') throw ending.reason;
        if (!isOver) return;
        // At random, so that instances which have collided do not all come back together.
        if (verdict === 'late') await sleep(Math.random() * 2 * LEAST_PATIENCE);
      } finally {
        endTurn?.();
      }
    }
  }

  private async judge(process: string, ping: () => Promise<unknown>): Promise<Verdict> {
    const mustPing =
      this.needsStore.get(process) ?? (this.running > 0 || this.lateInARow < TRIES_IF_UNKNOWN);
    if (!mustPing) return 'started';
    if (this.trying > this.width) return 'too many';
    return (await this.isAnswered(ping)) ? 'started' : 'late';
  }

  private async observe(process: string, work: () => Promise<unknown>): Promise<unknown> {
    const { needsStore } = this;
    if (needsStore.size >= MAX_PROCESSES) needsStore.clear();
    this.running++;
    try {
      const result = await onStoreCall.run(() => needsStore.set(process, true), work);
      // Work that has failed may not have got as far as its steps.
      if (!needsStore.has(process)) needsStore.set(process, false);
      return result;
    } finally {
      this.running--;
      this.advance();
    }
  }

  private async isAnswered(ping: () => Promise<unknown>): Promise<boolean> {
    const sentAt = performance.now();
    const answer = ping().then(() => {
      this.pingTimes = [...this.pingTimes, performance.now() - sentAt].slice(-PINGS_KEPT);
    });
    const usual = this.pingTimes.length === PINGS_KEPT ? Math.min(...this.pingTimes) : 0;
    const patience = Math.min(LEAST_PATIENCE + 3 * usual, MOST_PATIENCE);
    const isInTime = await settlesWithin(answer, patience);
    this.width = isInTime ? Math.min(this.width, this.trying) + 1 : 1;
    this.lateInARow = isInTime ? 0 : this.lateInARow + 1;
    if (!isInTime) this.holdOff();
    return isInTime;
  }

  private holdOff(): void {
    const isHolding = this.limit < Infinity;
    this.limit = Math.min(this.limit, Math.max(1, Math.floor(this.running * LIMIT_SHARE)));
    if (isHolding) return;
    startTimer(LIMIT_TIME * (1 + Math.random()), () => {
      this.limit = Infinity;
      this.advance();
    }).unref();
  }

  /** Resolves to a function that ends the turn, and may be called twice. */
  private async takeTurn(process: string): Promise<() => void> {
    await new Promise<void>((resolve) => {
      this.waiting.set(resolve, process);
      this.advance();
    });
    let isEnded = false;
    return () => {
      if (!isEnded) this.trying--;
      isEnded = true;
      this.advance();
    };
  }

  private advance(): void {
    for (const [resume, process] of this.waiting) {
      const isFull = this.trying >= this.width || this.trying + this.running >= this.limit;
      if (isFull && this.needsStore.get(process) !== false) return;
      this.trying++;
      this.waiting.delete(resume);
      resume();
    }
  }
}
