import type { Enclosure, Verdict } from './enclosure.js';
import { misuse, refuse } from '../errors.js';
import { retry, settlesWithin } from '../time.js';
import { encodeRecord, type IdempotencyRecord } from './record.js';
import type { Run } from './run.js';
import type { CommitStatus } from './store.js';
import type { StoreGateway } from './store-gateway.js';
import type { ClaimControl, Outcome } from './work.js';

/** An open transaction is asked after this often, so that a rollback frees its key within a second. */
const WATCH_BACKOFF = { retries: Infinity, interval: 10, multiplier: 2, maxInterval: 250 };

const CLAIM_LOST = { type: 'rejected', code: 'IDEMPOTENCY_KEY_IN_USE' } as const;

/**
 * `none`: no transaction has a say. `by hand`: `completeIn` has written the record, and the work goes
 * on. `aborted`: that write was refused, which dooms the transaction.
 */
type Stage = 'none' | 'by hand' | 'aborted' | CommitStatus;

interface Written {
  readonly record: IdempotencyRecord;
  readonly byHand: boolean;
}

/** Ends a run. Once a transaction has a say in that, the database decides, and not the handler. */
export class TransactionLink implements ClaimControl {
  pendingCommit?: Promise<boolean>;
  private stage: Stage = 'none';
  private written?: Written;
  /** Whether the library opened the transaction, so that nobody else would report its failure. */
  private isOwn = false;
  private runningWork?: Promise<void>;
  private checkingByHand?: Promise<void>;
  private isEnclosed = false;
  private verdict?: Verdict;
  private onVerdict?: () => Promise<boolean>;

  constructor(
    private readonly run: Run,
    private readonly gateway: StoreGateway,
  ) {}

  /** Follows work that runs inside a transaction, and gives what its caller is to wait for. */
  follow<T>(work: Promise<T>, isOwn: boolean, isOutlived: () => boolean): Promise<T> {
    this.isOwn = isOwn;
    const noteEnd = (): void => {
      this.runningWork = undefined;
      if (this.stage === 'none' && !isOutlived()) this.stage = 'rolled back';
      if (this.stage === 'by hand') this.stage = 'open';
    };
    this.runningWork = work.then(noteEnd, noteEnd);
    return isOwn ? this.untilAborted(work) : work;
  }

  /** The key will wait for this code's verdict, unless its record is written in a transaction. The first one given counts. */
  encloseIn(enclosure: Enclosure): void {
    this.isEnclosed ||= enclosure.onEnd(async (verdict) => {
      this.verdict = verdict;
      return (await this.onVerdict?.()) ?? true;
    });
  }

  /** running → completed, if and when the transaction commits. */
  async write(tx: unknown, result: IdempotencyRecord, { byHand = false } = {}): Promise<void> {
    const { run, gateway } = this;
    const record = gateway.fit(run.call, result);
    if (await gateway.completeIn(tx, run.call, run.claim, record)) {
      this.stage = byHand ? 'by hand' : 'open';
      this.written = { record, byHand };
      return;
    }
    this.stage = 'aborted';
    if (await gateway.renew(run.call, run.claim).catch(() => false)) {
      throw misuse(
        'The transaction is too old to see the claim on the key. Begin it inside the operation, or use READ COMMITTED. ' +
          'If that is so already, the store and the transaction are in different databases.',
      );
    }
    run.loseLease();
    throw refuse.claimLost(run.call.policy.retryAfter);
  }

  /** What has become of the record that was written. If the store cannot say, it is still `open`. */
  async fate(): Promise<CommitStatus> {
    if (this.stage === 'open') {
      const fate = await this.askStore();
      if (this.stage === 'open') this.stage = fate;
    }
    const { stage } = this;
    return stage === 'none' || stage === 'by hand' || stage === 'aborted' ? 'rolled back' : stage;
  }

  async isUndone(): Promise<boolean> {
    return this.written ? (await this.fate()) === 'rolled back' : this.verdict === 'undone';
  }

  noteWorkEnded({ isHeard = true } = {}): Promise<void> | undefined {
    if (this.stage !== 'by hand') return this.checkingByHand;
    this.stage = 'open';
    // A timeout may have made an interceptor roll back while the work ran on.
    if (!isHeard) return undefined;
    return (this.checkingByHand = this.fate().then((fate) => {
      // The work has seen its own rollback and dealt with it, so it is as if nothing had been written.
      if (fate === 'rolled back' || fate === 'lost') this.stage = 'none';
    }));
  }

  async markDone(): Promise<void> {
    await this.noteWorkEnded();
    if (this.stage === 'none' && (!this.isEnclosed || this.verdict === 'stands')) {
      await this.run.markDone();
    }
  }

  stopRenewing(): void {
    this.run.end();
  }

  /** Resolves to false if the caller must not hear this outcome. */
  end(outcome: Outcome): Promise<boolean> {
    const isLinked = this.stage !== 'none' || this.runningWork !== undefined;
    return isLinked ? this.endLinked(outcome) : this.settleOnVerdict(outcome);
  }

  async replaceResult(record: IdempotencyRecord): Promise<void> {
    if (await (this.pendingCommit ?? true)) await this.run.replaceResult(record);
  }

  private settleOnVerdict(outcome: Outcome): Promise<boolean> {
    const isWaiting = outcome.record && this.stage === 'none' && this.isEnclosed && !this.verdict;
    if (!isWaiting) return this.settle(outcome);
    this.pendingCommit = new Promise((resolve) => {
      this.onVerdict = async (): Promise<boolean> => {
        const isOurs = await this.settle(outcome);
        // The entry point has ended by now, and cannot report this refusal.
        if (!isOurs) this.gateway.reporter.emit?.(this.run.call, CLAIM_LOST);
        resolve(this.verdict === 'stands');
        return isOurs;
      };
    });
    return Promise.resolve(true);
  }

  /** A lost lease aborts our transaction. If its work then hangs, it must hold neither the key nor the caller. */
  private untilAborted<T>(work: Promise<T>): Promise<T> {
    const { signal, claim } = this.run;
    return new Promise((resolve, reject) => {
      const giveUp = (): void => {
        this.stopRenewing();
        void this.gateway.pauses
          .sleep(claim.lease, { holdProcess: false })
          .then((elapsed) => elapsed && reject(signal.reason as Error));
      };
      if (signal.aborted) giveUp();
      signal.addEventListener('abort', giveUp);
      void work.then(resolve, reject).then(() => signal.removeEventListener('abort', giveUp));
    });
  }

  private async endLinked(outcome: Outcome): Promise<boolean> {
    const { run, runningWork } = this;
    // A handler has sent its own response. That waits for our commit, unless the handler waits for it in turn.
    const mayCommit = this.isOwn && !run.signal.aborted;
    if (runningWork && !(mayCommit && (await settlesWithin(runningWork, run.claim.lease)))) {
      if (this.isOwn) run.loseLease();
      void runningWork.then(() => this.endLinked(outcome));
      return !this.isOwn;
    }
    await this.noteWorkEnded();
    if ((await this.fate()) !== 'open') return this.settleOnVerdict(outcome);
    this.pendingCommit = this.watch(outcome);
    return true;
  }

  /** The caller's transaction ends in its own time. Unless an enclosure tells of that, the store is asked until it has. */
  private async watch(outcome: Outcome): Promise<boolean> {
    let settling: Promise<boolean> | undefined;
    const settle = (): Promise<boolean> => (settling ??= this.settle(outcome));
    const isDecided = async (): Promise<boolean> => (await this.fate()) !== 'open';
    this.onVerdict = async (): Promise<boolean> => !(await isDecided()) || settle();
    await retry(this.gateway.pauses, this.run.call.policy.maxRunTime, isDecided, WATCH_BACKOFF);
    if (this.stage === 'open') this.run.end();
    else await settle();
    return this.stage === 'committed';
  }

  private async settle({ record, status, isInDoubt }: Outcome): Promise<boolean> {
    const { run, stage, written } = this;
    if (written && stage === 'committed') {
      if (record && improvesOn(written, this.gateway.fit(run.call, record))) {
        await run.complete(record);
      } else run.endCompleted(written.record);
      return true;
    }
    const verdict = this.verdict ?? (isInDoubt ? 'unknown' : 'stands');
    const stands = stage === 'none' && verdict === 'stands';
    // Work that was rolled back is never recorded as a success.
    const isUndone = stage === 'rolled back' || (stage === 'none' && !stands);
    if (record && (stands || (isUndone && isFailure(record)))) return run.complete(record);
    if (record && stage === 'none' && verdict === 'unknown') return run.abandon().then(() => true);
    await run.release(status);
    return !record || !(stage === 'aborted' || (stage === 'rolled back' && this.isOwn));
  }

  private askStore(): Promise<CommitStatus> {
    return this.gateway.commitStatus(this.run.call, this.run.claim).catch(() => 'open');
  }
}

function isFailure(record: IdempotencyRecord): boolean {
  return record.kind !== 'done' && (record.threw === true || (record.head?.status ?? 0) >= 400);
}

/** What a transaction has committed gives way only to the real response, or to the work's own final value. */
function improvesOn(written: Written, record: IdempotencyRecord): boolean {
  // After `completeIn`, an error response is a later failure, and the retry wants the committed value.
  if (record.kind === 'response') return !record.threw && !(written.byHand && isFailure(record));
  if (record.kind === 'done' || record.head) return false;
  return !encodeRecord(record).equals(encodeRecord(written.record));
}
