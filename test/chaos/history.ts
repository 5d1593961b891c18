// What a campaign records, and the checker reads.
import type { Order } from '../../sample/payments/tables.js';

/** Milliseconds on a clock that every process of this machine shares. */
export const now = (): number => Number(process.hrtime.bigint() / 1000n) / 1000;

export const STORE_TIMEOUT = 500;
/** By now the library has surely timed a store call out. */
export const LATE = STORE_TIMEOUT + 200;
/** For how long after it saw the store fail an instance delays its takeovers, and at most for one key. */
export const TAKEOVER_DELAY = { afterFailure: 6500, perKey: 15_000 };

/** One user's key, with every request that was sent for it. */
export interface Operation {
  /** `user/kind-number` */
  id: string;
  /** Sent to the route with `onAbandoned: 'reject'`. */
  rejectsAbandoned: boolean;
  /** Its client sends one request, whatever comes of it. */
  neverRetries?: boolean;
  exchanges: Exchange[];
  /** What the key answered after all the faults. */
  lastAnswer?: Exchange;
}

/** A `slow` handler outlasts its lease. A `large` response is too large to keep, or to fit in a socket's buffers. */
export type Kind = 'key' | 'slow' | 'large';
export const isKind = (kind: Kind, id: string): boolean => id.includes(`/${kind}-`);

export interface Exchange {
  sentAt: number;
  endedAt: number;
  instance: number;
  /** A status, the handler's own 409, or how the request ended without one. */
  outcome: number | 'sold out' | 'broken' | 'hung up' | 'hung';
  /** A `Result`, as JSON. */
  body?: string;
  isReplay?: boolean;
  /** Which 410 it was. */
  code?: string;
}

export const isFinal = ({ outcome }: Exchange): boolean =>
  outcome === 201 || outcome === 410 || outcome === 'sold out';
/** The 410 that says "done, result not kept". */
export const isNotKept = ({ code }: Exchange): boolean => code === 'IDEMPOTENCY_RESULT_UNAVAILABLE';
export const isUndone = ({ code }: Exchange): boolean => code === 'IDEMPOTENCY_UNDONE';

/** The body of a successful response. */
export interface Result {
  operation: string;
  attempt: string;
  padding: string;
  /** A checkout's order. */
  receipt?: object;
}

export interface HandlerNote {
  type: 'start' | 'effect' | 'end';
  operation: string;
  attempt: string;
  takeover?: boolean;
  /** At a checkout's start: the `stepKey` of each follow-up that it may have. */
  stepKeys?: string[];
  /** At the end: the status of an HTTP exception that the handler threw. */
  threw?: number;
}

export interface FollowUpNote {
  /** `event`: the queue was given a job. */
  type: 'follow-up start' | 'follow-up end' | 'event';
  stepKey: string;
  /** The same for each try. It is an event's job id. */
  key: string;
  /** Names the try. */
  run?: string;
  orderId?: number;
}

export interface StoreNote {
  /** `granted`: the store said yes. A call that is `late` may still be granted afterwards. */
  type: 'granted' | 'rejected' | 'late';
  call: 'claim' | 'renew' | 'complete' | 'release';
  key: string;
  token: string;
  sentAt: number;
}

export interface Stamp {
  at: number;
  instance: number;
  pid: number;
}

export type StoreLine = StoreNote & Stamp;
export type Line = ((HandlerNote | FollowUpNote) & Stamp) | StoreLine;

export interface Span {
  from: number;
  to: number;
}

export type Fault = Span & { name: string };
/** A time in which an app process stood still. */
export type Stall = Span & { instance: number };
/** From an app process's last signal until it was gone. */
export type Exit = Span & { instance: number; wasKilled: boolean };

export interface Evidence {
  lease: number;
  /** For how long the database may keep a dead process's transaction, and so its key. */
  orphanLifetime?: number;
  /** The apps' notes by operation, in the order of time. */
  lines: Map<string, Line[]>;
  /** The store calls that were rejected or late, by process. */
  failures: Map<number, StoreLine[]>;
  stalls: Stall[];
  exits: Exit[];
  /** Each lasts until the apps have recovered from its round. */
  faults: Fault[];
  /** Absent where the effect is a note. */
  checkouts?: {
    undoAfter: number;
    /** By operation, which is the customer. */
    orders: Map<string, Order[]>;
    charges: Map<string, { id: string; refunds: number }[]>;
  };
}

export function overlaps(span: Span, from: number, to: number): boolean {
  return span.from <= to && span.to >= from;
}

export function append<Key, Item>(groups: Map<Key, Item[]>, key: Key, item: Item): void {
  if (!groups.get(key)?.push(item)) groups.set(key, [item]);
}
