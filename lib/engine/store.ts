import { randomUUID } from 'node:crypto';
import { misuse } from '../errors.js';
import type { Outbox, OutboxRow } from '../follow-ups/outbox.js';
import type { Call } from './call.js';

/** One attempt's bid for a key. Every store call of that attempt is given the same claim. */
export interface Claim {
  /** Random, and the proof of ownership. Letters, digits, `-` and `_`. */
  readonly token: string;
  /** What a retry must repeat. Letters, digits, `-` and `_`; may be empty. */
  readonly fingerprint: string;
  /** Milliseconds for which the claim holds without a renewal. */
  readonly lease: number;
  /** Milliseconds for which the key is kept after it completes, or after its lease lapses. */
  readonly ttl: number;
  /** Whether an abandoned key with the same fingerprint may be acquired. */
  readonly mayTakeOver: boolean;
  /** @internal The key's rows of the outbox are read next, unless the answer says that it has none. */
  readonly needsRows?: boolean;
}

/** Short, since Redis keeps one for each key, and MySQL's column has room for 32 bytes. */
export function newToken(): string {
  // Node makes UUIDs in bulk, which `randomBytes` does not. The last nine bytes have 70 random bits.
  return Buffer.from(randomUUID().replaceAll('-', ''), 'hex').toString('base64url', 7);
}

export function newClaim({ fingerprint, policy: { lease, ttl } }: Call): Claim {
  return { token: newToken(), fingerprint, lease, ttl, mayTakeOver: false };
}

/** What a store holds under a key. */
export type StoreEntry =
  | { readonly state: 'running' | 'abandoned'; readonly fingerprint: string }
  | { readonly state: 'completed'; readonly fingerprint: string; readonly record: Buffer };

/** `abandoned` is a key whose lease has lapsed, so its attempt has died or hangs. */
export type KeyState = StoreEntry['state'];

/** One key of a store's listing. */
export interface StoredKey {
  /** As the store's methods take it, with no prefix of the store's or the client's own. */
  readonly key: string;
  readonly state: KeyState;
  /** Milliseconds until it expires. */
  readonly timeLeft: number;
}

/** The key, or the entry that stood in the way. */
export type ClaimResult =
  | {
      readonly state: 'acquired';
      readonly takeover: boolean;
      /** @internal */
      readonly hasNoRows?: boolean;
    }
  | StoreEntry;

export type Acquired = Extract<ClaimResult, { state: 'acquired' }>;

/** What is written before a step runs, in this order: its slot of the index, its claim, and any row for an undo. */
export interface StepStart {
  readonly slot: { readonly key: string; readonly claim: Claim; readonly record: Buffer };
  readonly key: string;
  readonly claim: Claim;
  readonly row?: OutboxRow;
}

/** A new record for a completed key, which keeps its fingerprint. */
export interface RecordChange {
  readonly record: Buffer;
  /** The key's new token, so that the claim which completed it can write no more. Without one, it keeps its own. */
  readonly token?: string;
  /** Milliseconds for which the key is kept from now on. Without this, it expires when it would have. */
  readonly ttl?: number;
}

/** What a store says of itself in the boot log and the configuration snapshot. */
export interface StoreInfo {
  readonly type: string;
  /** Whether other processes see the same records. */
  readonly shared: boolean;
  /** Whether races are settled among all the processes that see them. */
  readonly atomic: boolean;
  /** The key prefix or table. */
  readonly prefix?: string;
}

/** What a store's check at boot has found. */
export interface StoreWarning {
  readonly message: string;
  /** Whether it lets work run twice. That stops the boot. */
  readonly mayRunTwice?: boolean;
}

/** Runs one statement with `$1`-style parameters, and returns the driver's promise. */
export type SqlFunction = (sql: string, parameters: unknown[]) => PromiseLike<unknown>;

/**
 * What became of a record that was written in a transaction. It is `lost` if the key is no longer
 * that claim's, so that nothing can tell.
 */
export type CommitStatus = 'open' | 'committed' | 'rolled back' | 'lost';

/**
 * Where keys live. Each method is one atomic step, and is safe to repeat with the same claim.
 * Keys are printable ASCII without spaces, at most 200 characters long.
 */
export interface IdempotencyStore {
  /** Acquires a key that is absent, already this claim's, or abandoned and open to takeover. */
  claim(key: string, claim: Claim): Promise<ClaimResult>;
  /** Whether the key is still this claim's. If it is, and is unfinished, the lease starts afresh. */
  renew(key: string, claim: Claim): Promise<boolean>;
  /** Stores the record if the key is this claim's, completed or not, or is absent. */
  complete(key: string, claim: Claim, record: Buffer): Promise<boolean>;
  /** Gives up this claim's unfinished key: absent again, or abandoned again after a takeover. */
  release(key: string, claim: Claim): Promise<void>;
  /** Reads a key and changes nothing. */
  get(key: string): Promise<StoreEntry | undefined>;
  /** Removes a key in any state. False if there was none. */
  delete(key: string): Promise<boolean>;

  /**
   * Removes a key only if it is in that state, and that claim's if `token` is given. Says whether it did. Without
   * it, the `ifState` of `forget()` can only be `'abandoned'` or `'failed'`.
   */
  deleteIf?(key: string, state: KeyState, token?: string): Promise<boolean>;
  /**
   * Replaces the record of a completed key, only if it is still `old`. Says whether it did. Without it, `erase()`
   * throws.
   */
  replaceRecord?(key: string, old: Buffer, change: RecordChange): Promise<boolean>;
  /** @internal Ends this claim's lease now. For a store on which a renewal cannot shorten one. */
  abandon?(key: string, claim: Claim): Promise<void>;
  /**
   * Milliseconds until a key expires, or undefined if it is absent. Without it, `inspect()` gives no `expiresAt`.
   */
  timeLeft?(key: string): Promise<number | undefined>;
  /**
   * The keys that start with `prefix`, in any order and without their records. Each page is a small,
   * fixed amount of work however many keys there are, so it may be empty. Without it, `list()` and
   * `erase()` throw.
   */
  list?(prefix: string): AsyncIterable<readonly StoredKey[]>;

  /**
   * Looks for unsafe server settings at boot. A finding with `mayRunTwice` stops the boot, or fails every call if it
   * comes late. Reject in an outage: the store is then used unchecked, and is asked again.
   */
  check?(): Promise<StoreWarning[]>;
  /** Called last at shutdown, to stop the store's own timers. The app's client stays open. */
  onShutdown?(): void | Promise<void>;
  readonly info?: StoreInfo;
  /** Bytes. In the place of a larger record, the store is given "done, result not kept". */
  readonly maxRecordSize?: number;
}

/** A store in the app's own database. `tx` is the transaction object of its driver, or of an ORM. */
export interface TransactionalStore extends IdempotencyStore {
  readonly outbox: Outbox;
  /**
   * Stores the record inside the app's transaction. False unless the key is this claim's. The `rows` commit
   * with the record or not at all. One that this transaction has inserted already is skipped.
   */
  completeIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows?: readonly OutboxRow[],
  ): Promise<boolean>;
  /** Like `completeIn`, for a transactional step, whose key has no claim. False if the key is completed. */
  insertIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows?: readonly OutboxRow[],
  ): Promise<boolean>;
  /** Makes as many of these writes as one commit can, and says how many. It stops at a key or a row that exists. */
  startStep?(start: StepStart): Promise<number>;
  /** After `completeIn`. It changes nothing, and does not wait for the transaction. */
  commitStatus(key: string, claim: Claim): Promise<CommitStatus>;
  /** Rejects unless `tx` is an open transaction that the store can write in. */
  checkTransaction(tx: unknown): Promise<void>;
  /**
   * Whether a record could be written in `tx`, which may be of any database and must come to no harm. With
   * `hasClaim`, it must also see the claims made so far. If in doubt, false.
   */
  canJoin(tx: unknown, hasClaim: boolean): Promise<boolean>;
  /** Makes a transaction fail, and give up its locks, while its work still runs. */
  abortTransaction(tx: unknown): Promise<void>;
  /** The default of `transactions.run`. It gives its connection up at once if `signal` aborts. */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T>;
  /** The store calls these when it sees a sign of a failover, which the app's connections may not have survived. */
  readonly onFailover?: Set<() => void>;
  /** Set once the store has found that it shares a pooler's connections. It resolves when it has had one. */
  readonly pingPooler?: () => Promise<unknown>;
}

const TRANSACTION_METHODS: (keyof TransactionalStore)[] = [
  'completeIn',
  'insertIn',
  'commitStatus',
  'checkTransaction',
  'canJoin',
  'abortTransaction',
  'transaction',
];

/** With only some of the methods, a store could report work as done that was rolled back. */
export function isTransactional(store: IdempotencyStore): store is TransactionalStore {
  return TRANSACTION_METHODS.every((name) => typeof Reflect.get(store, name) === 'function');
}

/** `what` is the thing that needs it, such as "A transactional step". */
export function requireTransactional(store: IdempotencyStore, what: string): TransactionalStore {
  if (isTransactional(store)) return store;
  throw misuse(
    `${what} needs a transaction, and a store in the same database, such as PostgresStore. ` +
      `${storeNameOf(store)} cannot join a transaction.`,
  );
}

export function storeNameOf({ info, constructor }: IdempotencyStore): string {
  return info?.type ?? (constructor.name === 'Object' ? 'custom store' : constructor.name);
}
