import type { Call } from './call.js';
import type { Marks } from './marks.js';
import { DONE, DONE_FOR_NOW, type IdempotencyRecord, type KeptRecord } from './record.js';
import type { Claim } from './store.js';
import type { StoreGateway } from './store-gateway.js';

/**
 * `contested`: the key is not this attempt's, but it has no answer yet and may come free.
 * `failed`: the store did not take the result, or did not say so.
 */
export type Write = 'recorded' | 'contested' | 'refused' | 'failed';

/** About five seconds. A result that fails this often, while the store takes smaller writes, is not going to fit. */
const MAX_REJECTIONS = 10;

/** A write that has been sent. Its answer may come long after its deadline. */
interface Copy {
  state: 'in flight' | 'stored' | 'not stored';
  /** A mark was sent after it, and may have landed on top of it. */
  isInDoubt?: boolean;
}

/** Gets one result into the store, one copy at a time, or failing that the fact that the work is done. */
export class ResultWriter {
  /** Whether the key ends up with a result, and not just "done". */
  isKept = false;
  private copy?: Copy;
  private rejections = 0;
  private lastTry?: Promise<Write>;
  /** Absent if there is none, or once it has been given up. */
  private result?: KeptRecord;
  private hasRoom = false;
  /** Set if there never was a result. It may be provisional. */
  private readonly mark?: IdempotencyRecord;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly call: Call,
    private readonly claim: Claim,
    private readonly marks: Marks,
    record: IdempotencyRecord,
  ) {
    if (record.kind !== 'done') this.result = record;
    else this.mark = record;
  }

  write(): Promise<Write> {
    return (this.lastTry = this.tryOnce().catch(() => 'failed'));
  }

  /** Lets go of the result, and gives the try that may be under way. */
  close(): Promise<Write> | undefined {
    if (this.result && this.hasRoom) this.gateway.unwritten.remove(this.result);
    this.result = undefined;
    return this.lastTry;
  }

  private async tryOnce(): Promise<Write> {
    if (this.mark) return this.put(this.mark);
    const { unwritten, health } = this.gateway;
    if (this.result && !this.hasRoom) {
      this.hasRoom =
        unwritten.add(this.result) ||
        (!health.isFailing && (await unwritten.addWhenRoom(this.result)));
      if (!this.hasRoom) this.result = undefined;
    }

    // A store that answers in order has dealt with the copy by the time it answers this.
    if (this.isInFlight()) await this.gateway.renew(this.call, this.claim);
    if (this.isInFlight()) {
      const write = await this.fallBack();
      if (write !== 'failed') return write;
      // The store has taken a later write, so that copy is lost, or too much for it.
      if (this.isInFlight()) this.copy = undefined;
    }
    if (this.copy?.state === 'stored') return 'recorded';
    if (!this.result) return this.fallBack();
    try {
      return await this.put(this.result);
    } catch {
      return this.isInFlight() ? 'failed' : this.fallBack();
    }
  }

  /** Marks the key as done, so that the work is safe from a rerun whatever becomes of its result. */
  private async fallBack(): Promise<Write> {
    const { gateway, call, claim } = this;
    const isLast = !this.result || this.rejections + 1 >= MAX_REJECTIONS;
    // A write whose answer was lost, or a transaction, may have stored more than the mark would.
    const entry = await gateway.get(call, 'running');
    this.isKept ||= entry?.state === 'completed' && gateway.read(call, entry).kind !== 'done';
    if (this.isKept) {
      if (!(await gateway.renew(call, claim))) return 'refused';
    } else {
      const write = await this.put(isLast ? DONE : DONE_FOR_NOW);
      if (write !== 'recorded') return write;
    }
    this.marks.isSet = true;
    this.rejections++;
    return isLast ? 'recorded' : 'failed';
  }

  private async put(record: IdempotencyRecord): Promise<Write> {
    const { gateway, call } = this;
    if (await this.send(record)) return 'recorded';

    // Whoever took the key over may have failed, or may yet. This work did not, and must not rerun.
    const claim = { ...this.claim, mayTakeOver: true };
    const found = await gateway.claim(call, claim, 'running').catch(() => undefined);
    if (!found) return 'contested';
    if (found.state === 'acquired') return (await this.send(record)) ? 'recorded' : 'contested';
    const isOpen = found.state === 'running' && found.fingerprint === claim.fingerprint;
    return isOpen ? 'contested' : 'refused';
  }

  private send(record: IdempotencyRecord): Promise<boolean> {
    const { gateway, call, claim, marks } = this;
    if (record.kind === 'done') {
      if (this.copy) this.copy.isInDoubt = true;
      return gateway.complete(call, claim, record, (answer) => marks.follow(answer));
    }

    return gateway.complete(call, claim, record, (answer) => {
      const copy: Copy = (this.copy = { state: 'in flight' });
      const land = (isStored: boolean): void => {
        copy.state = isStored && !copy.isInDoubt ? 'stored' : 'not stored';
        this.isKept ||= copy.state === 'stored';
        if (isStored) marks.outrank(() => gateway.complete(call, claim, record));
      };
      answer.then(land, () => land(false));
    });
  }

  private isInFlight(): boolean {
    return this.copy?.state === 'in flight';
  }
}
