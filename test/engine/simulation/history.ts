import type { Connection } from './network.js';

/** One go at a call's work or at one of its steps. Times are positions in the order of events. */
export interface Try {
  /** What it returns if it runs and succeeds. No two are the same. */
  id: string;
  /** A step's is its call's, and `:step:<name>`. */
  key: string;
  fingerprint: string;
  connection: Connection;
  /** If so, it has succeeded only once its transaction has committed. */
  isTransactional: boolean;
  askedAt: number;
  startedAt?: number;
  isTakeover?: boolean;
  succeededAt?: number;
  /** A value, an error's message or a refusal's code. */
  answer?: string;
  answeredAt?: number;
  /** A step in its call's transaction gives its value before the commit. */
  isProvisional?: boolean;

  // Only in a checkout.
  /** Its instance has no follow-ups. */
  isOlder?: boolean;
  /** The keys of the steps whose values a call has received. */
  received?: string[];
  derivedKey?: string;
  /** By the clock. */
  startTime?: number;
  /** The step's effect takes longer than `undoAfter`. */
  isSlow?: boolean;
  /** It started on a renewal whose answer had waited out a pause. */
  isMisled?: boolean;
}

/** One try of an undo, or of an order's event. */
export interface FollowUpRun {
  /** Of the step or the call that it follows. */
  key: string;
  isEvent: boolean;
  givenKey: string;
  data?: string;
  connection: Connection;
  startedAt: number;
  startTime: number;
  /** Another try was running, on an instance that had no cause to lose its lease. */
  isBesideAnother: boolean;
  succeededAt?: number;
  hasEnded?: boolean;
}

/** What an operator has done. `book` and `cancel` are `resolve`, with a success and with a failure. */
export interface Repair {
  /** What `resolve` records. */
  id: string;
  key: string;
  kind: 'book' | 'cancel' | 'forget' | 'erase';
  keepSteps: boolean;
  ifState?: string;
  askedAt: number;
  answer?: unknown;
}

type Order = Pick<Try, 'id' | 'succeededAt' | 'received' | 'isOlder'>;

/** One graceful shutdown, and what it had left when it ended. */
export interface Shutdown {
  connection: Connection;
  /** Whether the store answered every call from the start of the shutdown. */
  isReachable: boolean;
  /** In milliseconds. */
  duration: number;
  endedAt?: number;
  claimsLeft?: number;
  timersLeft?: number;
}

/** All that happened in one play. */
export class History {
  readonly calls: Try[] = [];
  readonly steps: Try[] = [];
  readonly shutdowns: Shutdown[] = [];
  /** The database's own account of each claim that it granted, and each record that it took. */
  readonly grants: { key: string; at: number }[] = [];
  readonly records: { key: string; at: number; record: Buffer }[] = [];
  readonly removals: { key: string; at: number }[] = [];
  readonly followUps: FollowUpRun[] = [];
  readonly repairs: Repair[] = [];
  /** When every instance died, until the keys had expired. */
  downAt = 0;
  /** Once all is quiet. */
  readonly listedAsFailed: string[] = [];
  readonly rowsLeft: { key: string; stage: string }[] = [];
  /** Each key after the faults: the steps that `inspect` lists if it finds the key, and then one more call. */
  readonly endings: { listedSteps?: string[]; last: Try }[] = [];
  private events = 0;

  now() {
    return ++this.events;
  }

  /** Those that have committed, and those booked by hand, whether or not the operator has heard so. */
  ordersOf(key: string): Order[] {
    const booked = this.repairs
      .filter((repair) => repair.key === key && repair.kind === 'book')
      .map(({ id }) => ({
        id,
        succeededAt: this.records.find(({ record }) => record.includes(id))?.at,
      }));
    return [...this.calls.filter((call) => call.key === key), ...booked]
      .filter(({ succeededAt }) => succeededAt !== undefined)
      .sort((a, b) => a.succeededAt! - b.succeededAt!);
  }

  recordedAt(key: string) {
    return this.records.find((record) => record.key === key)?.at ?? Infinity;
  }
}
