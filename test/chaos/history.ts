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
  /** The app process that was asked. */
  instance?: number;
  isReplay?: boolean;
  /** Which 410 it was. */
  code?: string;
}

/** The 410 that says "done, result not kept". */
export const isNotKept = ({ code }: Exchange): boolean => code === 'IDEMPOTENCY_RESULT_UNAVAILABLE';

export const isFinal = ({ outcome }: Exchange): boolean => outcome === 201 || outcome === 410;

/** For how long after it saw the store fail an instance answers 409 in place of a takeover, and at most for one key. */
export const HOLD_BACK = { afterFailure: 6500, perKey: 15_000 };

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
