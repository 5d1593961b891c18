/** Milliseconds on a clock that every process of this machine shares. */
export const now = (): number => Number(process.hrtime.bigint() / 1000n) / 1000;

/** A line of an app's ledger, which is a file outside the store. */
export interface LedgerLine {
  type: 'start' | 'effect' | 'end' | 'recorded';
  /** `user/key` */
  operation: string;
  at: number;
  attempt?: string;
  /** When the attempt's request arrived, which is before it claimed. */
  arrivedAt?: number;
  takeover?: boolean;
  instance?: number;
}

export interface Exchange {
  sentAt: number;
  endedAt: number;
  /** A status, or how the request ended without one. */
  outcome: number | 'broken' | 'hung up' | 'hung';
  body?: string;
}

export interface Operation {
  id: string;
  /** Sent to the route with `onAbandoned: 'reject'`. */
  isStrict: boolean;
  exchanges: Exchange[];
}

export interface Fault {
  name: string;
  from: number;
  to: number;
  /** The app process that it hit, if it hit one and not the store. */
  instance?: number;
}
