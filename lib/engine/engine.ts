import { backoffDelays } from '../time.js';
import type { Call } from './call.js';
import { Overloaded } from './call-window.js';
import { codeOf, isRefusal, refuse } from '../errors.js';
import { HoldBack } from './hold-back.js';
import { DONE_FOR_NOW, type IdempotencyRecord, type KeptRecord } from './record.js';
import { Run } from './run.js';
import type { Shutdown } from './shutdown.js';
import { StoreCheck } from './store-check.js';
import { newToken, type Claim, type ClaimResult, type StoreEntry } from './store.js';
import type { StoreGateway } from './store-gateway.js';

/** About a second, in which a route that has just committed records its response. */
const RESPONSE_WAIT = { retries: 6, interval: 15, multiplier: 2 };

/** Run it, replay it, or (`undefined`) run it unprotected because `onStoreError` says so. */
export type Admission = Run | KeptRecord | undefined;

/** The key, or what stood in the way. A won claim can be `lost` in a stall, or come `too late` in a shutdown. */
type Bid = Run | StoreEntry | 'lost' | 'too late';

/**
 *             claim                      complete
 *  (absent) ────────► running ─────────────────────► completed ── ttl ──► (absent)
 *      ▲               │   │ lease lapses
 *      └─── release ───┘   └────────► abandoned ── claim (takeover) ──► running
 *
 * The claims are made here. `Run` makes the moves out of `running`.
 */
export class Engine {
  private readonly holdBack: HoldBack;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly shutdown: Shutdown,
    private readonly storeCheck: StoreCheck,
  ) {
    this.holdBack = new HoldBack(gateway.health);
  }

  /** Decides what becomes of a call, or throws its refusal. `uncommitted` may know the record of a key that is in use. */
  async admit(
    call: Call,
    uncommitted: () => Promise<IdempotencyRecord | undefined>,
  ): Promise<Admission> {
    const { policy } = call;
    const { reporter } = this.gateway;
    if (call.found) {
      reporter.emit?.(call, { type: 'hit', storeTime: call.found.storeTime });
      return call.found.record;
    }
    let waiting: Iterator<number, undefined> | undefined;
    let forResponse: typeof waiting;
    if (!this.shutdown.takes(call)) throw shuttingDown(call);

    const { storeCheck } = this;
    if (storeCheck.pending) await storeCheck.pending;
    if (storeCheck.fault) throw refuse.storeUnavailable(policy.retryAfter, storeCheck.fault);
    for (;;) {
      const askedAt = performance.now();
      let found: Bid;
      try {
        const isLocated = !call.formerKeys || (await this.gateway.locate(call));
        found = isLocated
          ? await this.bid(call, askedAt)
          : { state: 'running', fingerprint: call.fingerprint };
      } catch (error) {
        // A waiter knows that it is a duplicate, so it never proceeds.
        if (policy.onStoreError === 'proceed' && !waiting && !forResponse && isOutage(error)) {
          return undefined;
        }
        throw error;
      }
      if (found instanceof Run) return found;
      if (found === 'lost') continue;
      if (found === 'too late') throw shuttingDown(call);

      const storeTime = performance.now() - askedAt;
      const record =
        this.compare(call, found, storeTime) ??
        (found.state === 'running' ? await uncommitted() : undefined);
      if (record) {
        if (
          record === DONE_FOR_NOW &&
          (await this.pause((forResponse ??= backoffDelays(RESPONSE_WAIT))))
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
      if (found.state === 'abandoned') {
        if (found.fingerprint === call.fingerprint) throw refuse.outcomeUnknown();
        // A store lets only the same fingerprint take a key over.
        call.fingerprint = found.fingerprint;
        continue;
      }

      if (!waiting) reporter.emit?.(call, { type: 'contention', storeTime });
      if (policy.onConflict === 'reject') throw refuse.inUse(policy.retryAfter);
      if (!(await this.pause((waiting ??= backoffDelays(policy.wait)), call.pause))) {
        throw refuse.waitExhausted(policy.retryAfter);
      }
    }
  }

  /** Refuses a call that is no retry of the one in the store. Gives that one's record, if it has ended. */
  private compare(call: Call, found: StoreEntry, storeTime: number): IdempotencyRecord | undefined {
    const { gateway } = this;
    try {
      if (!gateway.isSameRequest(call, found)) throw refuse.reused();
      return found.state === 'completed' ? gateway.readAsRetry(call, found) : undefined;
    } catch (error) {
      if (codeOf(error) === 'IDEMPOTENCY_KEY_REUSED') {
        gateway.reporter.emit?.(call, { type: 'mismatch', storeTime });
      }
      throw error;
    }
  }

  /** Makes one claim. Shutdown waits for it from now until the end of its run. */
  private async bid(call: Call, askedAt: number): Promise<Bid> {
    const { gateway } = this;
    const claim = claimFor(call);
    let run: Run | undefined;
    const task = gateway.tasks.start();
    try {
      let found = await gateway.claim(call, claim);
      if (found.state === 'abandoned') found = await this.takeOver(call, claim, found);
      if (found.state !== 'acquired') return found;

      const storeTime = performance.now() - askedAt;
      if (storeTime > claim.lease / 2 && !(await this.isStillHeld(call, claim))) return 'lost';
      if (!this.shutdown.starts(call)) {
        gateway.strays.add(call, claim);
        return 'too late';
      }
      gateway.reporter.emit?.(call, { type: 'miss', storeTime });
      if (found.takeover) gateway.reporter.emit?.(call, { type: 'takeover' });
      run = new Run(gateway, call, claim, found.takeover, askedAt, task, this.shutdown.runs);
      return run;
    } finally {
      if (!run) task.close();
    }
  }

  /** A claim of its own, since the first may wait out an outage, and then find a lease lapsed that was alive. */
  private async takeOver(call: Call, claim: Claim, abandoned: StoreEntry): Promise<ClaimResult> {
    const { fingerprint } = abandoned;
    if (fingerprint !== call.fingerprint) return abandoned;
    if (this.holdBack.covers(call.storeKey)) return { state: 'running', fingerprint };
    if (call.policy.onAbandoned !== 'retry') return abandoned;
    return this.gateway.claim(call, { ...claim, mayTakeOver: true }, 'running');
  }

  /** Takes the next pause of a backoff. False if there is none left. */
  private async pause(
    backoff: Iterator<number, undefined>,
    take = (milliseconds: number): Promise<boolean> => this.gateway.pauses.sleep(milliseconds),
  ): Promise<boolean> {
    const milliseconds = backoff.next().value;
    return milliseconds !== undefined && take(milliseconds);
  }

  /** After a stall, the key may have been taken over, and even completed, since it was won. */
  private isStillHeld(call: Call, claim: Claim): Promise<boolean> {
    return this.gateway.renew(call, claim).catch(() => true);
  }
}

export function claimFor({ fingerprint, policy: { lease, ttl } }: Call): Claim {
  return { token: newToken(), fingerprint, lease, ttl, mayTakeOver: false };
}

function isOutage(error: unknown): boolean {
  if (!isRefusal(error) || error.cause instanceof Overloaded) return false;
  return error.code === 'IDEMPOTENCY_STORE_UNAVAILABLE';
}

function shuttingDown(call: Call): Error {
  return refuse.storeUnavailable(call.policy.retryAfter, new Error('The app is shutting down.'));
}
