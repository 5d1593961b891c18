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
}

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
  readonly records: { key: string; at: number }[] = [];
  /** Each key after the faults: the steps that `inspect` lists if it finds the key, and then one more call. */
  readonly endings: { listedSteps?: string[]; last: Try }[] = [];
  private events = 0;

  now() {
    return ++this.events;
  }

  recordedAt(key: string) {
    return this.records.find((record) => record.key === key)?.at ?? Infinity;
  }
}
