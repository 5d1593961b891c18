import { pauses } from './backoff.js';
import type { Call } from './call.js';
import { isRefusal, misuse, refuse } from '../errors.js';
import type { FailedOperation, Reporter } from '../events/events.js';
import {
  decodeRecord,
  DONE,
  encodeRecord,
  type Envelope,
  type IdempotencyRecord,
} from './record.js';
import {
  storeNameOf,
  type Claim,
  type ClaimResult,
  type Fate,
  type IdempotencyStore,
  type StoreEntry,
  type Transaction,
} from './store.js';
import { withDeadline, type Pauses } from './timers.js';

const BACKGROUND_BACKOFF = { retries: Infinity, interval: 50, multiplier: 2, maxInterval: 1000 };

/** The engine's one way to the store: it adds deadlines, the record format and error reports. */
export class StoreGateway {
  constructor(
    private readonly store: IdempotencyStore,
    private readonly timeout: number,
    readonly reporter: Reporter,
    readonly pauses: Pauses,
    private readonly envelope?: Envelope,
  ) {}

  async claim(call: Call, claim: Claim): Promise<ClaimResult> {
    let answer: Promise<ClaimResult> | undefined;
    try {
      answer = this.store.claim(call.storeKey, claim);
      return await withDeadline(answer, this.timeout);
    } catch (error) {
      if (answer && !isRefusal(error)) void this.releaseStray(call, claim, answer);
      throw this.failure(call, 'claim', error);
    }
  }

  renew(call: Call, claim: Claim): Promise<boolean> {
    return this.ask(call, 'renew', () => this.store.renew(call.storeKey, claim));
  }

  complete(call: Call, claim: Claim, record: IdempotencyRecord): Promise<boolean> {
    return this.ask(call, 'complete', () =>
      this.store.complete(call.storeKey, claim, this.write(call, record)),
    );
  }

  /** No deadline: the statement is part of the app's transaction, under the app's own limits. */
  completeIn(tx: unknown, call: Call, claim: Claim, record: IdempotencyRecord): Promise<boolean> {
    if (!this.store.completeIn) throw this.cannotJoin('completeIn()');
    return this.store.completeIn(tx as Transaction, call.storeKey, claim, this.write(call, record));
  }

  /** Throws at once on a store that cannot, so that a transactional step is refused before it has an effect. */
  inserterFor(
    call: Call,
    claim: Claim,
  ): (tx: unknown, record: IdempotencyRecord) => Promise<boolean> {
    const insertIn = this.store.insertIn?.bind(this.store);
    if (!insertIn) throw this.cannotJoin('A transactional step');
    return (tx, record) =>
      insertIn(tx as Transaction, call.storeKey, claim, this.write(call, record));
  }

  get knowsFates(): boolean {
    return this.store.fateOf !== undefined;
  }

  /** To a store that has only `completeIn`, an open transaction looks like one that has rolled back. */
  fateOf(call: Call, claim: Claim): Promise<Fate> {
    const byReading = async (): Promise<Fate> =>
      (await this.store.get(call.storeKey))?.state === 'completed' ? 'committed' : 'rolled back';
    return this.ask(call, 'get', () => this.store.fateOf?.(call.storeKey, claim) ?? byReading());
  }

  release(call: Call, claim: Claim): Promise<void> {
    return this.ask(call, 'release', () => this.store.release(call.storeKey, claim));
  }

  get(call: Call): Promise<StoreEntry | undefined> {
    return this.ask(call, 'get', () => this.store.get(call.storeKey));
  }

  delete(call: Call): Promise<boolean> {
    return this.ask(call, 'delete', () => this.store.delete(call.storeKey));
  }

  /** The record, or "done, result not kept" if it is past the call's limit or the store's. */
  fit(call: Call, record: IdempotencyRecord): IdempotencyRecord {
    if (record.kind === 'done') return record;
    if (record.body.length > call.policy.maxResponseSize) return DONE;
    const limit = this.store.maxRecordSize;
    return limit !== undefined && this.write(call, record).length > limit ? DONE : record;
  }

  read(call: Call, entry: { fingerprint: string; record: Buffer }): IdempotencyRecord {
    try {
      const boundTo = binding(call.storeKey, entry.fingerprint);
      return decodeRecord(this.envelope?.open(entry.record, boundTo) ?? entry.record);
    } catch (error) {
      throw this.failure(call, 'decode', error);
    }
  }

  /** Repeats a write until it resolves to true, `limit` milliseconds pass, or the app shuts down. */
  async retry(
    limit: number,
    settle: () => Promise<boolean>,
    backoff = BACKGROUND_BACKOFF,
  ): Promise<void> {
    const end = performance.now() + limit;
    for (const pause of pauses(backoff)) {
      if (!(await this.pauses.take(pause, { holdProcess: false }))) return;
      if ((await settle().catch(() => false)) || performance.now() > end) return;
    }
  }

  /** A claim that failed or came late may have landed, and nobody is going to run it. */
  private async releaseStray(
    call: Call,
    claim: Claim,
    answer: Promise<ClaimResult>,
  ): Promise<void> {
    const late = await answer.catch(() => undefined);
    if (late && late.state !== 'acquired') return;
    // Not reported: the claim's own failure has been.
    const release = async (): Promise<true> =>
      withDeadline(this.store.release(call.storeKey, claim), this.timeout).then(() => true);
    await release().catch(() => this.retry(claim.lease, release));
  }

  private write(call: Call, record: IdempotencyRecord): Buffer {
    const bytes = encodeRecord(record);
    return this.envelope?.seal(bytes, binding(call.storeKey, call.fingerprint)) ?? bytes;
  }

  private async ask<T>(call: Call, operation: FailedOperation, send: () => Promise<T>): Promise<T> {
    try {
      return await withDeadline(send(), this.timeout);
    } catch (error) {
      throw this.failure(call, operation, error);
    }
  }

  private cannotJoin(what: string): Error {
    return misuse(
      `${what} needs a store in the same database as the transaction, such as PostgresStore. ` +
        `${storeNameOf(this.store)} cannot join a transaction.`,
    );
  }

  private failure(call: Call, operation: FailedOperation, error: unknown): Error {
    this.reporter.error(call, operation, error);
    return isRefusal(error) ? error : refuse.storeUnavailable(call.policy.retryAfter, error);
  }
}

function binding(storeKey: string, fingerprint: string): string {
  return `${storeKey} ${fingerprint}`;
}
