import type { Encryption } from '../codecs/encryption.js';
import { isRefusal, misuse, refuse } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import type { FailedOperation } from '../events/events.js';
import { NoOutboxError, type Outbox, type OutboxRow } from '../follow-ups/outbox.js';
import { storedContextOf, subKeyOf } from '../identity/store-key.js';
import { noteStoreCall } from '../transactions/admission.js';
import { isCommitConfirmed } from '../transactions/commit-status.js';
import type { Call } from './call.js';
import {
  decodeRecord,
  encodeRecord,
  withoutResult,
  type IdempotencyRecord,
  type StoredRecord,
} from './record.js';
import {
  isTransactional,
  newClaim,
  requireTransactional,
  storeNameOf,
  type Claim,
  type ClaimResult,
  type CommitStatus,
  type IdempotencyStore,
  type KeyState,
  type RecordChange,
  type StoreEntry,
  type TransactionalStore,
} from './store.js';
import { StoreHealth } from './store-health.js';
import { StoreLimiter, type Lane, type StoreRequest } from './store-limiter.js';

export type CompletedEntry = Extract<StoreEntry, { state: 'completed' }>;

/** What goes with a step's claim: the record of its slot, and any row for an undo. */
export interface FirstWrites {
  readonly slot: Call;
  readonly record: IdempotencyRecord;
  readonly row?: OutboxRow;
}

/**
 * The library's one way to the store. It sends each call through the limiter, turns records into bytes
 * and back, and reports a failure before it throws it as `IDEMPOTENCY_STORE_UNAVAILABLE`.
 */
export class StoreClient {
  readonly health = new StoreHealth();
  readonly outbox?: Outbox;
  private readonly joining?: TransactionalStore;
  private readonly limiter: StoreLimiter;

  constructor(
    private readonly store: IdempotencyStore,
    timeout: number,
    private readonly events: EventHub,
    private readonly encryption?: Encryption,
  ) {
    this.limiter = new StoreLimiter(timeout, this.health);
    if (isTransactional(store)) this.joining = store;
    this.outbox = this.joining?.outbox;
  }

  get hasBacklog(): boolean {
    return this.limiter.hasBacklog;
  }

  claim(
    call: Call,
    claim: Claim,
    lane = usualLane(call),
    afterWaiting?: StoreRequest<ClaimResult>['afterWaiting'],
  ): Promise<ClaimResult> {
    return this.send(call, 'claim', lane, () => this.store.claim(call.storeKey, claim), {
      afterWaiting,
    });
  }

  get canStartSteps(): boolean {
    return this.joining?.startStep !== undefined;
  }

  startStep(call: Call, claim: Claim, { slot, record, row }: FirstWrites): Promise<number> {
    const start = async (): Promise<number> =>
      this.joining?.startStep?.({
        slot: { key: slot.storeKey, claim: newClaim(slot), record: this.encode(slot, record) },
        key: call.storeKey,
        claim,
        row,
      }) ?? 0;
    return this.send(call, 'claim', 'step', start);
  }

  async renew(call: Call, claim: Claim, lane: Lane = 'renewal'): Promise<boolean> {
    const { store, limiter } = this;
    try {
      return await this.send(call, 'renew', lane, () => store.renew(call.storeKey, claim));
    } catch (error) {
      // A rejected renewal alone is no outage, but it may be the only sign of one. A read will tell.
      if (!this.health.isFailing) {
        limiter
          .run({ lane: 'retry', key: call.storeKey, send: () => store.get(call.storeKey) })
          .catch(() => undefined);
      }
      throw error;
    }
  }

  complete(
    call: Call,
    claim: Claim,
    record: IdempotencyRecord,
    lane: Lane = 'running',
  ): Promise<boolean> {
    // Encoded only when it is sent, so that a result which waits is not in memory twice.
    const complete = (): Promise<boolean> =>
      this.store.complete(call.storeKey, claim, this.encode(call, record));
    const resultBytes = record.kind === 'done' ? 0 : record.body.length;
    return this.send(call, 'complete', lane, complete, { resultBytes });
  }

  release(call: Call, claim: Claim, lane: Lane): Promise<void> {
    return this.send(call, 'release', lane, () => this.store.release(call.storeKey, claim));
  }

  async abandon(call: Call, claim: Claim): Promise<void> {
    const { store } = this;
    const abandon = (): Promise<unknown> =>
      store.abandon?.(call.storeKey, claim) ?? store.renew(call.storeKey, { ...claim, lease: 1 });
    await this.send(call, 'release', 'running', abandon);
  }

  get(call: Call, lane = usualLane(call)): Promise<StoreEntry | undefined> {
    return this.send(call, 'get', lane, () => this.store.get(call.storeKey));
  }

  /** Undefined too if the store cannot tell. */
  async timeLeft(call: Call): Promise<number | undefined> {
    const timeLeft = this.store.timeLeft?.bind(this.store);
    return timeLeft && this.send(call, 'get', 'running', () => timeLeft(call.storeKey));
  }

  delete(call: Call): Promise<boolean> {
    return this.send(call, 'delete', usualLane(call), () => this.store.delete(call.storeKey));
  }

  /** Throws at once on a store that cannot, so that nothing is removed before the refusal. */
  prepareDeleteIf(call: Call, state: KeyState): () => Promise<boolean> {
    const deleteIf = this.store.deleteIf?.bind(this.store);
    if (deleteIf) {
      return () => this.send(call, 'delete', 'running', () => deleteIf(call.storeKey, state));
    }
    throw misuse(
      `ifState: '${state}' needs a store with deleteIf(), and ${storeNameOf(this.store)} has none.`,
    );
  }

  /** Removes a key that is this claim's. A store with no `deleteIf` checks no token, so `renew` first. */
  deleteOwn(call: Call, claim: Claim, state: KeyState): Promise<boolean> {
    const { store } = this;
    const remove = (): Promise<boolean> =>
      store.deleteIf?.(call.storeKey, state, claim.token) ?? store.delete(call.storeKey);
    return this.send(call, 'delete', 'running', remove);
  }

  /** Replaces the record of a completed key, unless it has changed since `entry` was read. Says whether it did. */
  async replaceRecord(
    call: Call,
    entry: CompletedEntry,
    { record, context, isClosed }: StoredRecord,
    change: Omit<RecordChange, 'record'> = {},
  ): Promise<boolean> {
    const replace = this.store.replaceRecord?.bind(this.store);
    if (!replace) {
      throw misuse(
        `${storeNameOf(this.store)} cannot change a stored result: it has no replaceRecord().`,
      );
    }
    const bytes = this.seal(call, entry.fingerprint, encodeRecord(record, context, isClosed));
    return this.send(call, 'complete', 'running', () =>
      replace(call.storeKey, entry.record, { ...change, record: bytes }),
    );
  }

  /** An outbox that is not set up says nothing of the store's health, and is no failure to report. */
  async inOutbox<T>(call: Call, use: (outbox: Outbox) => Promise<T>): Promise<T> {
    const send = (): Promise<T | NoOutboxError> =>
      use(this.outbox as Outbox).catch((error: unknown) => {
        if (error instanceof NoOutboxError) return error;
        throw error;
      });
    const answer = await this.send(call, 'outbox', 'running', send);
    if (answer instanceof NoOutboxError) throw answer;
    return answer;
  }

  // A write in the app's transaction skips the limiter: it is on the app's connection, under the app's limits.

  completeIn(
    tx: unknown,
    call: Call,
    claim: Claim,
    record: IdempotencyRecord,
    rows?: OutboxRow[],
  ): Promise<boolean> {
    const store = requireTransactional(this.store, 'completeIn()');
    return store.completeIn(tx, call.storeKey, claim, this.encode(call, record), rows);
  }

  /** Throws at once on a store that cannot, so that a transactional step is refused before it has an effect. */
  prepareInsertIn(
    call: Call,
    claim: Claim,
  ): (tx: unknown, record: IdempotencyRecord, rows?: OutboxRow[]) => Promise<boolean> {
    const store = requireTransactional(this.store, 'A transactional step');
    return (tx, record, rows) =>
      store.insertIn(tx, call.storeKey, claim, this.encode(call, record), rows);
  }

  /** Throws on a store that has no outbox. */
  requireOutbox(what: string): void {
    requireTransactional(this.store, what);
  }

  commitStatus(call: Call, claim: Claim): Promise<CommitStatus> {
    if (isCommitConfirmed(claim)) return Promise.resolve('committed');
    const store = requireTransactional(this.store, 'completeIn()');
    return this.send(call, 'get', 'running', () => store.commitStatus(call.storeKey, claim));
  }

  /**
   * Moves a call to the first of its former keys that holds its record or its first step. Resolves to false,
   * and leaves it undecided, while one is running: only its record will say whose that key is.
   */
  async locate(call: Call): Promise<boolean> {
    const { formerKeys = [] } = call;
    const keys = formerKeys.flatMap((key) => [key, subKeyOf(key, 'slot', '0')]);
    const read = (): Promise<(StoreEntry | undefined)[]> =>
      Promise.all(keys.map((key) => this.store.get(key)));
    const entries = keys.length > 0 ? await this.send(call, 'get', 'new', read) : [];
    const owns = entries.map((entry, at) => {
      if (entry?.state !== 'completed') return undefined;
      const { context } = this.decode({ ...call, storeKey: keys[at] as string }, entry);
      return call.context?.matches(context) ?? true;
    });
    // A claim has no context, so it counts unless a record says that the key is another's.
    const index = formerKeys.findIndex((_, at) => {
      const [result, step] = owns.slice(2 * at);
      return step === true || (result ?? step ?? Boolean(entries[2 * at] ?? entries[2 * at + 1]));
    });
    if (entries[2 * index]?.state === 'running') return false;
    call.storeKey = formerKeys[index] ?? call.storeKey;
    call.formerKeys = undefined;
    return true;
  }

  /** The record, or "done, result not kept" if it is past the call's limit or the store's. */
  fit(call: Call, record: IdempotencyRecord): IdempotencyRecord {
    if (record.kind === 'done') return record;
    const limit = this.store.maxRecordSize;
    const isTooLarge =
      record.body.length > call.policy.maxResponseSize ||
      (limit !== undefined && this.encode(call, record).length > limit);
    return isTooLarge ? withoutResult(record) : record;
  }

  /** Throws `IDEMPOTENCY_KEY_REUSED` unless `call` is a retry of the entry's. Gives its record, if it has one yet. */
  readForRetry(call: Call, entry: StoreEntry): IdempotencyRecord | undefined {
    const isSame = entry.fingerprint === call.fingerprint || call.accepts?.(entry.fingerprint);
    // A record that `resolve` gave to an absent key has no fingerprint, and may be for any request.
    const mayBeForAny = entry.state === 'completed' && entry.fingerprint === '';
    if (!isSame && !mayBeForAny) throw refuse.reused();
    if (entry.state !== 'completed') return undefined;

    const { record, context, isClosed } = this.decode(call, entry);
    // One that was erased no longer says so, and must stay done: a reused event would run.
    if (!isSame && record.kind !== 'done' && !record.anyRequest) throw refuse.reused();
    if (record.kind === 'done' && record.hasFailed && isClosed) throw refuse.undone();
    const difference = call.context?.differenceFrom(context);
    if (difference) throw refuse.reused(difference);
    return record;
  }

  decode(call: Call, { record, fingerprint }: CompletedEntry): StoredRecord {
    try {
      return decodeRecord(this.encryption?.open(record, binding(call, fingerprint)) ?? record);
    } catch (error) {
      throw this.report(call, 'decode', error);
    }
  }

  encode(call: Call, record: IdempotencyRecord): Buffer {
    return this.seal(call, call.fingerprint, encodeRecord(record, storedContextOf(call)));
  }

  private seal(call: Call, fingerprint: string, bytes: Buffer): Buffer {
    return this.encryption?.seal(bytes, binding(call, fingerprint)) ?? bytes;
  }

  private send<T>(
    call: Call,
    operation: FailedOperation,
    lane: Lane,
    send: () => Promise<T>,
    extra?: Pick<StoreRequest<T>, 'resultBytes' | 'afterWaiting'>,
  ): Promise<T> {
    noteStoreCall();
    return this.limiter
      .run({ lane, key: call.storeKey, send, ...extra })
      .catch((error: unknown) => {
        throw this.report(call, operation, error);
      });
  }

  private report(call: Call, operation: FailedOperation, error: unknown): Error {
    if (!call.isQuiet) this.events.error(call, operation, error);
    return isRefusal(error) ? error : refuse.storeUnavailable(call.policy.retryAfter, error);
  }
}

function usualLane({ isStep }: Call): Lane {
  return isStep ? 'step' : 'new';
}

/** What an encrypted record is tied to, so that it cannot be moved to another key or request. */
function binding({ storeKey }: Call, fingerprint: string): string {
  return `${storeKey} ${fingerprint}`;
}
