import type { Call } from './call.js';
import { DONE, DONE_FOR_NOW, type IdempotencyRecord } from './record.js';
import type { Claim } from './store.js';
import type { StoreGateway } from './store-gateway.js';

/**
 * `contested`: the key is not this attempt's, but it has no answer yet and may come free.
 * `failed`: the store did not take the result, or did not say so.
 */
export type Write = 'recorded' | 'contested' | 'refused' | 'failed';

/** A result that fails this often, while the store takes smaller writes, is not going to fit. */
const MAX_REJECTIONS = 4;

/** A write that has been sent. Its answer may come long after its deadline. */
interface Copy {
  state: 'in flight' | 'stored' | 'not stored';
}

/** Gets one result into the store, one copy at a time, or failing that the fact that the work is done. */
export class ResultWriter {
  /** Whether the store has said that this claim has completed the key, with the result or without. */
  hasCompletedKey = false;
  /** Whether the key ends up with a result, and not just "done". */
  isKept: boolean;
  private copy?: Copy;
  private rejections = 0;
  private lastTry?: Promise<Write>;
  /** Absent once the result has been given up. */
  private record?: IdempotencyRecord;
  private readonly mayFallBack: boolean;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly call: Call,
    private readonly claim: Claim,
    record: IdempotencyRecord,
    mayWriteLate: boolean,
  ) {
    this.record = record;
    this.isKept = record.kind !== 'done';
    this.mayFallBack = mayWriteLate && this.isKept;
    gateway.unwritten.add(record);
    if (gateway.health.isFailing) this.giveUpIfOverLimit();
  }

  async write(): Promise<Write> {
    const isFirst = !this.lastTry;
    const write = await (this.lastTry = this.tryOnce().catch(() => 'failed'));
    if (isFirst && write !== 'recorded') this.giveUpIfOverLimit();
    return write;
  }

  /** Lets go of the result, and gives the try that may be under way. */
  close(): Promise<Write> | undefined {
    this.giveUp();
    return this.lastTry;
  }

  private async tryOnce(): Promise<Write> {
    if (this.isInFlight()) await this.gateway.renew(this.call, this.claim);
    if (this.isInFlight()) {
      // The store has answered a later call, so that copy is lost, or too much for it.
      this.copy = undefined;
      const write = await this.fallBack();
      if (write !== 'failed') return write;
    }
    if (this.copy?.state === 'stored') return 'recorded';
    if (!this.record) return this.fallBack();
    try {
      return await this.put(this.record, this.follow);
    } catch {
      return this.isInFlight() ? 'failed' : this.fallBack();
    }
  }

  /** Marks the key as done, so that the work is safe from a rerun whatever becomes of its result. */
  private async fallBack(): Promise<Write> {
    if (!this.mayFallBack) return 'failed';
    const { gateway, call, claim } = this;
    const isLast = !this.record || this.rejections + 1 >= MAX_REJECTIONS;
    // A write whose answer was lost, or a transaction, may have stored more than the mark would.
    const entry = await gateway.get(call, 'running');
    const hasResult = entry?.state === 'completed' && gateway.read(call, entry).kind !== 'done';
    if (hasResult) {
      if (!(await gateway.renew(call, claim))) return 'refused';
    } else {
      const write = await this.put(isLast ? DONE : DONE_FOR_NOW);
      if (write !== 'recorded') return write;
    }
    this.hasCompletedKey = true;
    this.rejections++;
    if (!isLast) return 'failed';
    this.isKept = hasResult;
    return 'recorded';
  }

  private async put(
    record: IdempotencyRecord,
    onSent?: (answer: Promise<boolean>) => void,
  ): Promise<Write> {
    const { gateway, call } = this;
    if (await gateway.complete(call, this.claim, record, onSent)) return 'recorded';

    // Whoever took the key over may have failed, or may yet. This work did not, and must not rerun.
    const claim = { ...this.claim, mayTakeOver: true };
    const found = await gateway.claim(call, claim, 'running').catch(() => undefined);
    if (!found) return 'contested';
    if (found.state === 'acquired') {
      return (await gateway.complete(call, claim, record, onSent)) ? 'recorded' : 'contested';
    }
    const isOpen = found.state === 'running' && found.fingerprint === claim.fingerprint;
    return isOpen ? 'contested' : 'refused';
  }

  private readonly follow = (answer: Promise<boolean>): void => {
    const copy: Copy = (this.copy = { state: 'in flight' });
    answer.then(
      (isStored) => (copy.state = isStored ? 'stored' : 'not stored'),
      () => (copy.state = 'not stored'),
    );
  };

  private isInFlight(): boolean {
    return this.copy?.state === 'in flight';
  }

  private giveUpIfOverLimit(): void {
    if (this.mayFallBack && this.gateway.unwritten.isOverLimit) this.giveUp();
  }

  private giveUp(): void {
    if (this.record) this.gateway.unwritten.remove(this.record);
    this.record = undefined;
  }
}
