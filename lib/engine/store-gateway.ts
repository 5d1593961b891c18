import { subKeyOf } from '../identity/store-key.js';
import type { Call } from './call.js';
import { isRefusal, misuse, refuse } from '../errors.js';
import type { FailedOperation, Reporter } from '../events/events.js';
import {
  decodeRecord,
  DONE,
  encodeRecord,
  type Envelope,
  type IdempotencyRecord,
  type StoredRecord,
} from './record.js';
import {
  requireTransactional,
  storeNameOf,
  type Claim,
  type ClaimResult,
  type CommitStatus,
  type IdempotencyStore,
  type KeyState,
  type StoreEntry,
} from './store.js';
import type { StoreHealth } from './store-health.js';
import { Strays } from './strays.js';
import { Tasks } from './tasks.js';
import type { Sleeper } from '../time.js';
import { Unwritten } from './unwritten.js';
import { StoreTimeout, Valve, type Lane } from './valve.js';

/** Is given the store's own answer, which has no deadline. */
type OnSent = (answer: Promise<boolean>) => void;

type Completed = Extract<StoreEntry, { state: 'completed' }>;

/** The engine's one way to the store: it adds the valve, the record format and error reports. */
export class StoreGateway {
  readonly tasks = new Tasks();
  readonly unwritten: Unwritten;
  readonly health: StoreHealth;
  readonly strays: Strays;
  private readonly valve: Valve;

  constructor(
    private readonly store: IdempotencyStore,
    timeout: number,
    readonly reporter: Reporter,
    readonly pauses: Sleeper,
    private readonly envelope?: Envelope,
  ) {
    this.valve = new Valve(timeout);
    this.unwritten = new Unwritten(timeout);
    this.health = this.valve.health;
    // Not reported: the claim's own failure has been.
    const release = (key: string, claim: Claim): Promise<void> =>
      this.valve.pass('running', key, () => store.release(key, claim));
    this.strays = new Strays(release, pauses, this.tasks);
  }

  claim(call: Call, claim: Claim, lane = laneOf(call)): Promise<ClaimResult> {
    let answer: Promise<ClaimResult> | undefined;
    const send = (): Promise<ClaimResult> => (answer = this.store.claim(call.storeKey, claim));
    return this.valve.pass(lane, call.storeKey, send).catch((error: unknown) => {
      if (answer && !isRefusal(error)) {
        this.strays.follow(call, claim, answer, error instanceof StoreTimeout);
      }
      throw this.failure(call, 'claim', error);
    });
  }

  async renew(call: Call, claim: Claim): Promise<boolean> {
    const { storeKey } = call;
    try {
      return await this.ask(call, 'renew', 'renewal', () => this.store.renew(storeKey, claim));
    } catch (error) {
      // A rejected renewal alone is no outage, but it may be the only sign of one.
      if (!this.health.isFailing) {
        this.valve.pass('running', storeKey, () => this.store.get(storeKey)).catch(() => undefined);
      }
      throw error;
    }
  }

  complete(call: Call, claim: Claim, record: IdempotencyRecord, onSent?: OnSent): Promise<boolean> {
    const send = (): Promise<boolean> =>
      this.store.complete(call.storeKey, claim, this.write(call, record));
    return this.ask(call, 'complete', 'result', followed(send, onSent));
  }

  /** No deadline: the statement is part of the app's transaction, under the app's own limits. */
  completeIn(tx: unknown, call: Call, claim: Claim, record: IdempotencyRecord): Promise<boolean> {
    const store = requireTransactional(this.store, 'completeIn()');
    return store.completeIn(tx, call.storeKey, claim, this.write(call, record));
  }

  /** Throws at once on a store that cannot, so that a transactional step is refused before it has an effect. */
  inserterFor(
    call: Call,
    claim: Claim,
  ): (tx: unknown, record: IdempotencyRecord) => Promise<boolean> {
    const store = requireTransactional(this.store, 'A transactional step');
    return (tx, record) => store.insertIn(tx, call.storeKey, claim, this.write(call, record));
  }

  commitStatus(call: Call, claim: Claim): Promise<CommitStatus> {
    const store = requireTransactional(this.store, 'completeIn()');
    return this.ask(call, 'get', 'running', () => store.commitStatus(call.storeKey, claim));
  }

  release(call: Call, claim: Claim): Promise<void> {
    return this.ask(call, 'release', 'running', () => this.store.release(call.storeKey, claim));
  }

  async abandon(call: Call, claim: Claim): Promise<void> {
    const { store } = this;
    const send = (): Promise<unknown> =>
      store.abandon?.(call.storeKey, claim) ?? store.renew(call.storeKey, { ...claim, lease: 1 });
    await this.ask(call, 'release', 'running', send);
  }

  get(call: Call, lane = laneOf(call)): Promise<StoreEntry | undefined> {
    return this.ask(call, 'get', lane, () => this.store.get(call.storeKey));
  }

  delete(call: Call, lane = laneOf(call), onSent?: OnSent): Promise<boolean> {
    const send = (): Promise<boolean> => this.store.delete(call.storeKey);
    return this.ask(call, 'delete', lane, followed(send, onSent));
  }

  /** Throws at once on a store that cannot, so that nothing is removed before the refusal. */
  deleterIf(call: Call, state: KeyState): () => Promise<boolean> {
    const deleteIf = this.store.deleteIf?.bind(this.store);
    if (deleteIf) {
      return () => this.ask(call, 'delete', 'running', () => deleteIf(call.storeKey, state));
    }
    throw misuse(
      `ifState: '${state}' needs a store with deleteIf(), and ${storeNameOf(this.store)} has none.`,
    );
  }

  /** Removes a key that `claim` holds. On a store with no `deleteIf`, a fresh lease has to keep others out. */
  async deleteHeld(call: Call, claim: Claim): Promise<boolean> {
    const { store } = this;
    const send = (): Promise<boolean> =>
      store.deleteIf?.(call.storeKey, 'running', claim.token) ?? store.delete(call.storeKey);
    return (await this.renew(call, claim)) && this.ask(call, 'delete', 'running', send);
  }

  /** Undefined too if the store cannot tell. */
  async timeLeft(call: Call): Promise<number | undefined> {
    const timeLeft = this.store.timeLeft?.bind(this.store);
    return timeLeft && this.ask(call, 'get', 'running', () => timeLeft(call.storeKey));
  }

  /** The record, or "done, result not kept" if it is past the call's limit or the store's. */
  fit(call: Call, record: IdempotencyRecord): IdempotencyRecord {
    if (record.kind === 'done') return record;
    if (record.body.length > call.policy.maxResponseSize) return DONE;
    const limit = this.store.maxRecordSize;
    return limit !== undefined && this.write(call, record).length > limit ? DONE : record;
  }

  read(call: Call, entry: Completed): IdempotencyRecord {
    return this.open(call, entry).record;
  }

  /** Like `read`, for a caller who is to get the result. It refuses one whose context is another. */
  readAsRetry(call: Call, entry: Completed): IdempotencyRecord {
    const { record, context } = this.open(call, entry);
    const difference = call.context?.differenceFrom(context);
    if (difference) throw refuse.reused(difference);
    return record;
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
    const entries = keys.length > 0 ? await this.ask(call, 'get', 'new', read) : [];
    const owns = entries.map((entry, at) => {
      if (entry?.state !== 'completed') return undefined;
      const { context } = this.open({ ...call, storeKey: keys[at] as string }, entry);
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

  isSameRequest(call: Call, entry: StoreEntry): boolean {
    if (entry.fingerprint === call.fingerprint || call.accepts?.(entry.fingerprint)) return true;
    if (entry.fingerprint !== '' || entry.state !== 'completed') return false;
    const record = this.read(call, entry);
    return record.kind !== 'done' && record.anyRequest === true;
  }

  open(call: Call, entry: Completed): StoredRecord {
    try {
      const boundTo = binding(call.storeKey, entry.fingerprint);
      return decodeRecord(this.envelope?.open(entry.record, boundTo) ?? entry.record);
    } catch (error) {
      throw this.failure(call, 'decode', error);
    }
  }

  private write(call: Call, record: IdempotencyRecord): Buffer {
    const bytes = encodeRecord(record, call.context?.kept());
    return this.envelope?.seal(bytes, binding(call.storeKey, call.fingerprint)) ?? bytes;
  }

  private ask<T>(
    call: Call,
    operation: FailedOperation,
    lane: Lane,
    send: () => Promise<T>,
  ): Promise<T> {
    return this.valve.pass(lane, call.storeKey, send).catch((error: unknown) => {
      throw this.failure(call, operation, error);
    });
  }

  private failure(call: Call, operation: FailedOperation, error: unknown): Error {
    this.reporter.error(call, operation, error);
    return isRefusal(error) ? error : refuse.storeUnavailable(call.policy.retryAfter, error);
  }
}

function followed(send: () => Promise<boolean>, onSent?: OnSent): () => Promise<boolean> {
  return () => {
    const answer = send();
    onSent?.(answer);
    return answer;
  };
}

function laneOf({ isStep }: Call): Lane {
  return isStep ? 'running' : 'new';
}

function binding(storeKey: string, fingerprint: string): string {
  return `${storeKey} ${fingerprint}`;
}
