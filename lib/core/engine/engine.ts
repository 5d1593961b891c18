import { pauses } from './backoff.js';
import type { Call } from './call.js';
import { isRefusal, refuse } from '../errors.js';
import { DONE_FOR_NOW, type KeptRecord } from './record.js';
import { Run } from './run.js';
import type { Claim, ClaimResult } from './store.js';
import type { StoreGateway } from './store-gateway.js';
import { settlesWithin } from './timers.js';
import { newToken } from './token.js';

/** About a second, in which a route that has just committed records its response. */
const RESPONSE_WAIT = { retries: 6, interval: 15, multiplier: 2 };

/** Run it, replay it, or (`undefined`) run it unprotected because `onStoreError` says so. */
export type Admission = Run | KeptRecord | undefined;

/**
 *             claim                      complete
 *  (absent) ────────► running ─────────────────────► completed ── ttl ──► (absent)
 *      ▲               │   │ lease lapses
 *      └─── release ───┘   └────────► abandoned ── claim (takeover) ──► running
 *
 * The claims are made here. `Run` makes the moves out of `running`.
 */
export class Engine {
  /** Each unfinished run, with whatever waits for its end. */
  private readonly runs = new Map<Run, (() => void) | undefined>();
  private closed = false;

  constructor(private readonly gateway: StoreGateway) {}

  /** Decides what becomes of a call, or throws its refusal. */
  async admit(call: Call): Promise<Admission> {
    const { policy } = call;
    const { reporter } = this.gateway;
    if (call.found) {
      reporter.emit?.(call, { type: 'hit', storeTime: call.found.storeTime });
      return call.found.record;
    }
    const claim = claimFor(call);
    let waiting: Iterator<number, undefined> | undefined;
    let forResponse: typeof waiting;
    // A step belongs to an attempt that shutdown is waiting for.
    if (this.closed && !call.isStep) throw shuttingDown(call);

    for (;;) {
      const askedAt = performance.now();
      let found: ClaimResult;
      try {
        found = await this.gateway.claim(call, claim);
      } catch (error) {
        // A waiter knows that it is a duplicate, so it never proceeds.
        if (policy.onStoreError === 'proceed' && !waiting && !forResponse && isOutage(error)) {
          return undefined;
        }
        throw error;
      }
      const storeTime = performance.now() - askedAt;

      if (found.state === 'acquired') {
        if (storeTime > claim.lease / 2 && !(await this.isStillHeld(call, claim))) continue;
        reporter.emit?.(call, { type: 'miss', storeTime });
        if (found.takeover) reporter.emit?.(call, { type: 'takeover' });
        return this.start(call, claim, found.takeover, askedAt);
      }
      if (found.fingerprint !== call.fingerprint) {
        reporter.emit?.(call, { type: 'mismatch', storeTime });
        throw refuse.reused();
      }
      if (found.state === 'completed') {
        const record = this.gateway.read(call, found);
        if (
          record === DONE_FOR_NOW &&
          (await this.pause((forResponse ??= pauses(RESPONSE_WAIT))))
        ) {
          continue;
        }
        if (record.kind === 'done') {
          // Without a step's value its attempt cannot resume, and is neither done nor undone.
          throw call.isStep ? refuse.outcomeUnknown() : refuse.resultUnavailable();
        }
        reporter.emit?.(call, { type: 'hit', storeTime });
        return record;
      }
      if (found.state === 'abandoned') throw refuse.outcomeUnknown();

      if (!waiting) reporter.emit?.(call, { type: 'contention', storeTime });
      if (policy.onConflict === 'reject') throw refuse.inUse(policy.retryAfter);
      if (!(await this.pause((waiting ??= pauses(policy.wait))))) {
        throw refuse.waitExhausted(policy.retryAfter);
      }
    }
  }

  /** Waits, for at most `limit` milliseconds, until the runs under way have stored their results. */
  async drain(limit: number): Promise<void> {
    const ends = Array.from(
      this.runs.keys(),
      (run) => new Promise<void>((resolve) => this.runs.set(run, resolve)),
    );
    await settlesWithin(Promise.all(ends), limit);
  }

  /** Takes no more calls, drains, and stops every timer. */
  async close(limit: number): Promise<void> {
    this.closed = true;
    await this.drain(limit);
    this.gateway.pauses.end();
    for (const run of this.runs.keys()) run.end();
  }

  /** Takes the next pause of a backoff. False if there is none left. */
  private async pause(backoff: Iterator<number, undefined>): Promise<boolean> {
    const milliseconds = backoff.next().value;
    return milliseconds !== undefined && this.gateway.pauses.take(milliseconds);
  }

  /** After a stall, the key may have been taken over, and even completed, since it was won. */
  private isStillHeld(call: Call, claim: Claim): Promise<boolean> {
    return this.gateway.renew(call, claim).catch(() => true);
  }

  private start(call: Call, claim: Claim, takeover: boolean, claimedAt: number): Run {
    const run = new Run(this.gateway, call, claim, takeover, claimedAt, this.onRunEnd);
    this.runs.set(run, undefined);
    return run;
  }

  private readonly onRunEnd = (run: Run): void => {
    this.runs.get(run)?.();
    this.runs.delete(run);
  };
}

export function claimFor({ fingerprint, policy: { lease, ttl, onAbandoned } }: Call): Claim {
  return { token: newToken(), fingerprint, lease, ttl, mayTakeOver: onAbandoned === 'retry' };
}

function isOutage(error: unknown): boolean {
  return isRefusal(error) && error.code === 'IDEMPOTENCY_STORE_UNAVAILABLE';
}

function shuttingDown(call: Call): Error {
  return refuse.storeUnavailable(call.policy.retryAfter, new Error('The app is shutting down.'));
}
