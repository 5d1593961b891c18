import type { Values } from '../codecs/values.js';
import { codeOf, isRefusal, refuse } from '../errors.js';
import { backoffDelays } from '../time.js';
import type { Call } from './call.js';
import { ChurnMap } from './churn-map.js';
import { ClaimWriter, type WriterParts } from './claim-writer.js';
import { Execution, type ExecutionOptions, type ExecutionParts } from './execution.js';
import { HeldClaim } from './held-claim.js';
import { ResultRecorder, type Operation, type Outcome, type RunResult } from './operation.js';
import type { IdempotencyRecord, KeptRecord } from './record.js';
import { shuttingDown } from './shutdown.js';
import { Steps } from './steps.js';
import { newClaim, type Acquired, type Claim, type ClaimResult, type StoreEntry } from './store.js';
import type { StoreCheck } from './store-check.js';
import { NotSent, StoreDown } from './store-limiter.js';

/** About a second, in which a route that has just committed records its response. */
const RESPONSE_WAIT = { retries: 6, interval: 15, multiplier: 2 };

/** More than one, so that a claim which is stuck does not hold up its own retry. */
const MAX_CLAIMS_PER_KEY = 4;

const ACQUIRED: ClaimResult = { state: 'acquired', takeover: false };

interface ClaimInFlight {
  readonly call: Call;
  readonly answer: Promise<ClaimResult>;
}

/** The call is a retry of finished work, and gets this record. */
export interface Replay {
  readonly kind: 'replay';
  readonly record: KeptRecord;
}

export interface EngineParts extends Omit<
  WriterParts & ExecutionParts,
  'backlog' | 'uncommitted' | 'createSteps'
> {
  readonly values: Values;
  readonly storeCheck: StoreCheck;
}

/**
 * Decides what becomes of each call. An entry point calls `runOnce`, or if it is driven by events, `begin`.
 *
 *             claim                      complete
 *  (absent) ────────► running ─────────────────────► completed ── ttl ──► (absent)
 *      ▲               │   │ lease lapses
 *      └─── release ───┘   └────────► abandoned ── claim (takeover) ──► running
 */
export class Engine {
  private readonly parts: EngineParts & WriterParts & ExecutionParts;
  /** By store key, the oldest first. */
  private readonly claiming = new ChurnMap<string, ClaimInFlight[]>();

  constructor(parts: EngineParts) {
    this.parts = {
      ...parts,
      backlog: { bytes: 0 },
      uncommitted: new Map(),
      createSteps: (execution) => new Steps({ ...parts, runOnce: this.runOnce }, execution),
    };
  }

  /** Runs an operation unless it has run before. With no `call`, as when there is no key, it just runs. */
  readonly runOnce = async (
    call: Call | undefined,
    operation: Operation,
  ): Promise<RunResult<unknown[]>> => {
    const { values, events, shutdown } = this.parts;
    const recorder = new ResultRecorder(operation, call, values, events);
    const execution = await this.begin(call, recorder, operation.beforeClaim);
    if (execution.kind === 'replay') {
      return { value: await recorder.replay(execution.record), replayed: true };
    }

    let results: unknown[];
    let outcome: Outcome;
    try {
      operation.onStage?.('running');
      results = await shutdown.trace(call, () => execution.enter(() => operation.run(execution)));
      outcome = await recorder.outcome(results, execution.isProtected);
      if (call?.isKeyless) await execution.endKeyless(results);
    } catch (error) {
      await execution.release();
      throw error;
    }
    const mayAnswer = await (outcome.record
      ? execution.complete(outcome.record)
      : execution.release());
    if (call && !mayAnswer) throw execution.whyNotAnswered();
    if (outcome.error) throw outcome.error;
    return { value: results, replayed: false };
  };

  /** Claims the key, and gives the handle of the work or the record to replay. Throws the call's refusal. */
  async begin(
    call: Call | undefined,
    options: ExecutionOptions,
    beforeClaim?: Operation['beforeClaim'],
  ): Promise<Execution | Replay> {
    if (!call?.policy.enabled || call.isKeyless) return new Execution(this.parts, options, call);
    const { events, shutdown, storeCheck } = this.parts;
    const { policy } = call;
    if (call.found) {
      events.emit(call, { type: 'hit', storeTime: call.found.storeTime });
      return { kind: 'replay', record: call.found.record };
    }
    if (!shutdown.accepts(call)) throw tooLate(call);
    if (storeCheck.pending) await storeCheck.pending;
    if (storeCheck.fault) throw refuse.storeUnavailable(policy.retryAfter, storeCheck.fault);

    let keyDelays: Iterator<number, undefined> | undefined;
    let responseDelays: typeof keyDelays;
    for (;;) {
      const askedAt = performance.now();
      let found: HeldClaim | StoreEntry | undefined;
      try {
        found = await this.claim(call, askedAt, beforeClaim);
      } catch (error) {
        // A call that has waited knows that it is a duplicate, so it never runs unprotected.
        const mayProceed = policy.onStoreError === 'proceed' && !keyDelays && !responseDelays;
        if (mayProceed && isOutage(error)) return new Execution(this.parts, options, call);
        throw error;
      }
      if (found instanceof HeldClaim) {
        const execution = new Execution(this.parts, options, call, found);
        return execution.followUps && !found.acquired.hasNoRows ? execution.prepare() : execution;
      }
      if (!found) {
        if (!shutdown.mayStart(call)) throw tooLate(call);
        continue;
      }

      const storeTime = performance.now() - askedAt;
      const record =
        this.readForRetry(call, found, storeTime) ??
        (found.state === 'running' ? await this.findUncommitted(call, options) : undefined);
      if (record?.kind === 'done' && record.isProvisional) {
        if (await this.sleep((responseDelays ??= backoffDelays(RESPONSE_WAIT)))) continue;
      }
      if (record?.kind === 'done') {
        // Without a step's value its attempt cannot resume, and is neither done nor undone.
        throw call.isStep ? refuse.outcomeUnknown() : refuse.resultUnavailable();
      }
      if (record) {
        events.emit(call, { type: 'hit', storeTime });
        return { kind: 'replay', record };
      }
      if (found.state === 'abandoned') {
        if (found.fingerprint === call.fingerprint) throw refuse.outcomeUnknown();
        // The call accepts that fingerprint, and a store lets only the same one take a key over.
        call.fingerprint = found.fingerprint;
        continue;
      }

      if (!keyDelays) events.emit(call, { type: 'contention', storeTime });
      if (policy.onConflict === 'reject') throw refuse.inUse(policy.retryAfter);
      if (!(await this.sleep((keyDelays ??= backoffDelays(policy.wait)), call.pause))) {
        throw refuse.waitExhausted(policy.retryAfter);
      }
    }
  }

  /** The handle of an operation with no key, for an entry point that streams its results. */
  beginUnprotected(operation: Operation, keyless?: Call): Execution {
    const { values, events } = this.parts;
    return new Execution(
      this.parts,
      new ResultRecorder(operation, undefined, values, events),
      keyless,
    );
  }

  /** Public for `resolve`, `forget` and `ping`, which claim a key and run no work. */
  createWriter(call: Call, claim?: Claim): ClaimWriter {
    return new ClaimWriter(this.parts, call, claim);
  }

  /** Asks for the key once. Gives the claim if it is won, what stood in the way, or nothing if it was won too late. */
  private async claim(
    call: Call,
    askedAt: number,
    beforeClaim: Operation['beforeClaim'],
  ): Promise<HeldClaim | StoreEntry | undefined> {
    const { store, shutdown, followUps } = this.parts;
    if (call.formerKeys && !(await store.locate(call))) return running(call);

    const needsRows = followUps.isInUse && !call.isStep;
    const writer = this.createWriter(
      call,
      needsRows ? { ...newClaim(call), needsRows } : undefined,
    );
    let held: HeldClaim | undefined;
    shutdown.waitFor(writer);
    try {
      const isWon = beforeClaim && (await beforeClaim(writer));
      let found = isWon ? ACQUIRED : await this.acquireOrShare(writer);
      if (found.state === 'abandoned') found = await this.takeOver(writer, found);
      if (found.state !== 'acquired') return found;
      return (held = await this.hold(writer, found, askedAt));
    } finally {
      if (!held) shutdown.stopWaitingFor(writer);
    }
  }

  private async hold(
    writer: ClaimWriter,
    acquired: Acquired,
    askedAt: number,
  ): Promise<HeldClaim | undefined> {
    const { store, events, shutdown } = this.parts;
    const { call, claim, claimedAt } = writer;
    const wonAt = performance.now();
    // After a slow answer or a stall, the key may have been taken over since it was won, and even completed.
    const isOld = wonAt - claimedAt > claim.lease / 2;
    const isRenewed = isOld ? await store.renew(call, claim).catch(() => undefined) : undefined;
    if (isRenewed === false) return undefined;
    if (!shutdown.mayStart(call)) {
      void writer.discard();
      return undefined;
    }
    events.emit(call, { type: 'miss', storeTime: wonAt - askedAt });
    if (acquired.takeover) events.emit(call, { type: 'takeover' });
    return new HeldClaim(this.parts, writer, acquired, isRenewed ? wonAt : claimedAt);
  }

  /** Past a few claims in flight for one key, a call shares the answer to another's, so that a crowd costs the store little. */
  private async acquireOrShare(writer: ClaimWriter): Promise<ClaimResult> {
    const { call } = writer;
    let earlier = this.claiming.get(call.storeKey)?.[MAX_CLAIMS_PER_KEY - 1];
    if (!earlier) return this.acquire(writer);
    // That claim was sent before this call came, so any other answer may be out of date. The next one's is not.
    if ((await earlier.answer.catch(() => undefined))?.state === 'acquired') {
      return running(earlier.call);
    }
    earlier = this.claiming.get(call.storeKey)?.[MAX_CLAIMS_PER_KEY - 1];
    if (!earlier) return this.acquire(writer);

    const found = await earlier.answer.catch((cause: unknown) => {
      // It is a known duplicate, so it must not run unprotected.
      const notSent = new NotSent(
        "The store has just failed for another call with this key, so this one was not sent. See this error's cause.",
        { cause },
      );
      throw refuse.storeUnavailable(call.policy.retryAfter, notSent);
    });
    return found.state === 'acquired' ? running(earlier.call) : copyOf(found);
  }

  private acquire(writer: ClaimWriter): Promise<ClaimResult> {
    const { call } = writer;
    const claims = this.claiming.get(call.storeKey) ?? [];
    const answer = writer.acquire().finally(() => {
      claims.splice(claims.indexOf(own), 1);
      if (claims.length === 0) this.claiming.delete(call.storeKey);
    });
    const own: ClaimInFlight = { call, answer };
    claims.push(own);
    this.claiming.set(call.storeKey, claims);
    return answer;
  }

  /** Takes over with a second claim. The first may have been delayed by an outage, so its view of the lease is stale. */
  private async takeOver(writer: ClaimWriter, abandoned: StoreEntry): Promise<ClaimResult> {
    const { call } = writer;
    if (abandoned.fingerprint !== call.fingerprint) return abandoned;
    if (this.parts.store.health.delaysTakeover(call.storeKey)) return running(call);
    return call.policy.onAbandoned === 'retry' ? writer.acquire(true, 'running') : abandoned;
  }

  private readForRetry(
    call: Call,
    found: StoreEntry,
    storeTime: number,
  ): IdempotencyRecord | undefined {
    try {
      return this.parts.store.readForRetry(call, found);
    } catch (error) {
      if (codeOf(error) === 'IDEMPOTENCY_KEY_REUSED') {
        this.parts.events.emit(call, { type: 'mismatch', storeTime });
      }
      throw error;
    }
  }

  private async findUncommitted(
    call: Call,
    { context }: ExecutionOptions,
  ): Promise<IdempotencyRecord | undefined> {
    const { uncommitted, transactions } = this.parts;
    return uncommitted.get(call.storeKey)?.shareUncommitted(call, transactions.current(context));
  }

  /** Sleeps for the next delay of a backoff. False if there is none left, or the sleep was cut short. */
  private async sleep(
    delays: Iterator<number, undefined>,
    pause?: Call['pause'],
  ): Promise<boolean> {
    const delay = delays.next().value;
    return delay !== undefined && (pause?.(delay) ?? this.parts.sleeper.sleep(delay));
  }
}

function running({ fingerprint }: Call): StoreEntry {
  return { state: 'running', fingerprint };
}

/** A codec may give a caller the very bytes of its record. */
function copyOf(entry: StoreEntry): StoreEntry {
  return entry.state === 'completed' ? { ...entry, record: Buffer.from(entry.record) } : entry;
}

function isOutage(error: unknown): boolean {
  if (!isRefusal(error) || error.code !== 'IDEMPOTENCY_STORE_UNAVAILABLE') return false;
  return error.cause instanceof StoreDown || !(error.cause instanceof NotSent);
}

function tooLate({ policy }: Call): Error {
  return refuse.storeUnavailable(policy.retryAfter, shuttingDown());
}
