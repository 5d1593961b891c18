import { setImmediate } from 'node:timers/promises';
import type { HttpException } from '@nestjs/common';
import { DONE, type IdempotencyRecord } from '../engine/record.js';
import type { Run } from '../engine/run.js';
import { after } from '../engine/timers.js';
import { statusOf } from './detach.js';
import type { Exchange } from './exchange.js';
import { headSince, type LiveHead } from './head.js';
import type { RawTap } from './raw-tap.js';
import { Recording, type RecordingListener } from './recording.js';
import { judge, type Ending, type Verdict } from './verdict.js';

/** How long Nest's pipeline gets to write a result after a hang-up, before the value is kept instead. */
const PIPELINE_GRACE = 1000;

/**
 * Follows a claimed request until it is known what its key should remember. The handler, the
 * interceptors above it and the connection each end in their own time, and in any order.
 */
export class RouteRun implements RecordingListener {
  /** Set by the method's wrapper, after the pipes. */
  entered = false;
  private ending?: Ending;
  private value: unknown;
  /** The head as the handler left it, before a filter wrote over it. */
  private handlerHead: LiveHead;
  private author?: 'handler' | 'nest' | 'other';
  private recording!: Recording;
  /** An answer that went out before the response was detached. */
  private earlier?: Recording;
  private tap!: RawTap;
  private chainLetGo = false;
  private detached = false;
  private linger?: NodeJS.Timeout;
  private settled?: Promise<boolean>;

  constructor(
    private readonly exchange: Exchange,
    private readonly run: Run,
  ) {
    const { raw } = exchange.outlet;
    this.handlerHead = { status: raw.statusCode, headers: exchange.earlierHeaders };
    this.capture();
    raw.on('close', () => this.onClose());
  }

  returned(value: unknown): void {
    this.value = value;
    this.noteHandlerHead();
    this.finish({ kind: 'returned', status: this.handlerHead.status });
  }

  threw(error: unknown): void {
    this.noteHandlerHead();
    this.finish(this.entered ? { kind: 'threw', error } : { kind: 'not-entered' });
  }

  /** The interceptors above no longer wait for the handler: a timeout, or a hang-up. */
  letGo(): void {
    if (this.ending) return;
    this.noteHandlerHead();
    this.chainLetGo = true;
  }

  /** An interceptor above tries again. A failed try frees the key, and any other keeps it. */
  async yieldToRetry(): Promise<void> {
    if (!this.ending || this.ending.kind === 'returned' || this.author) return;
    this.settled ??= this.run.release().then(() => true);
    await this.settled;
  }

  onBegin({ status }: LiveHead): boolean {
    this.author = this.authorOf(status);
    this.lingerIfUnheard();
    return this.author !== 'other' && !this.settled;
  }

  onProgress(): void {
    this.linger?.refresh();
  }

  async onEnd(): Promise<boolean> {
    if (!this.ending && this.verdict().keep === 'nothing') {
      // Timeout middleware answers 503 too. The key stays claimed while the handler runs.
      await setImmediate();
      if (!this.ending) return true;
    }
    return this.settle();
  }

  onSent(): void {
    if (this.ending || this.settled || this.detached) return;
    // If the handler writes nothing more, an answer that looked like its own was its own.
    const { recording, author } = this;
    this.earlier = author === 'handler' ? recording : undefined;
    this.detached = true;
    this.author = undefined;
    this.exchange.outlet.detach(this.handlerHead);
    this.capture();
  }

  onDropped(): void {
    this.exchange.answerClaimLost();
  }

  /** The result for `completeIn`, with the head that the handler has set so far. */
  valueRecord(value: unknown): IdempotencyRecord {
    const { runtime, settings } = this.exchange.handler;
    this.noteHandlerHead();
    const record = runtime.executor.values.encode(this.run.call, value, settings.type);
    return { ...record, head: headSince(this.exchange.earlierHeaders, this.handlerHead) };
  }

  private capture(): void {
    this.recording = new Recording(this.exchange.handler.settings.maxResponseSize, this);
    this.tap = this.exchange.outlet.capture(this.recording);
  }

  private authorOf(status: number): 'handler' | 'nest' | 'other' {
    const { ownsResponse } = this.exchange.handler;
    if (this.ending) return ownsResponse && this.ending.kind === 'returned' ? 'handler' : 'nest';
    if (this.detached) return 'handler';
    if (ownsResponse) return this.chainLetGo && status >= 400 ? 'other' : 'handler';
    return this.chainLetGo || status >= 400 ? 'other' : 'handler';
  }

  private noteHandlerHead(): void {
    const { outlet } = this.exchange;
    if (this.author !== 'other')
      this.handlerHead = { status: statusOf(outlet.raw), headers: outlet.headers() };
  }

  private finish(ending: Ending): void {
    this.ending = ending;
    const isBegun = this.author === 'handler';
    if (isBegun && !this.recording.isActive) return void this.settle();
    // Whatever a filter does to a response that has begun, it will not be whole.
    if (isBegun && ending.kind !== 'returned') return void this.recording.end(false);
    const isNobodyWriting =
      this.chainLetGo ||
      this.author === 'other' ||
      (this.detached && this.exchange.handler.ownsResponse);
    if (!isBegun && isNobodyWriting) return void this.settle();
    this.lingerIfUnheard();
  }

  private onClose(): void {
    if (this.settled) return;
    this.tap.onClose();
    // A writer that waits for room would wait for good.
    if (this.recording.isActive && !this.recording.isOverLimit)
      this.exchange.outlet.raw.emit('drain');
    this.lingerIfUnheard();
  }

  /** With the client gone, a response may never be finished. It gets a while, and no longer. */
  private lingerIfUnheard(): void {
    const { outlet, handler } = this.exchange;
    if (this.settled || this.linger || !this.ending || !(outlet.raw.destroyed || this.detached))
      return;
    const isHandlersTurn = handler.ownsResponse && this.ending.kind === 'returned';
    // A @Res() handler that has yet to answer may still be at work.
    if (isHandlersTurn && !this.author) return;
    const { lease } = handler.settings;
    const patience = isHandlersTurn ? lease : Math.min(lease, PIPELINE_GRACE);
    this.linger = after(patience, () => void this.settle()).unref();
  }

  private settle(): Promise<boolean> {
    clearTimeout(this.linger);
    return (this.settled ??= this.store(this.verdict()));
  }

  private verdict(): Verdict {
    const { ending, exchange, author } = this;
    const recording = author === 'handler' || author === 'nest' ? this.recording : this.earlier;
    const response = recording?.head && {
      status: recording.head.status,
      isWhole: recording.isWhole,
      byHandler: author !== 'nest',
    };
    const { ownsResponse } = exchange.handler;
    const facts = { ending, response, ownsResponse, hungUp: exchange.outlet.raw.destroyed };
    return judge(facts, (status) => exchange.isCacheable(status));
  }

  private async store(verdict: Verdict): Promise<boolean> {
    const { run } = this;
    if (verdict.keep === 'nothing') {
      await run.release(verdict.status);
      return true;
    }
    const record = this.recordOf(verdict.keep);
    const isFailure = this.ending?.kind === 'threw' && this.author !== 'handler';
    // What a transaction has committed gives way to nothing but a successful response.
    const isImprovement = record.kind === 'response' && !isFailure && record.head.status < 400;
    if (isImprovement || !(await run.mayBeCommitted())) return run.complete(record);
    await run.release();
    return true;
  }

  private recordOf(keep: 'response' | 'value' | 'exception' | 'done'): IdempotencyRecord {
    const { recording, ending } = this;
    const { earlierHeaders, handler } = this.exchange;
    if (keep === 'response' && recording.head && recording.isWhole) {
      const head = headSince(earlierHeaders, recording.head);
      const threw = ending?.kind === 'threw' && this.author === 'nest';
      return { kind: 'response', head, body: recording.body(), threw, direct: recording.direct };
    }
    if (keep === 'response' || keep === 'done' || recording.isOverLimit) return DONE;

    const exception = ending?.kind === 'threw' ? (ending.error as HttpException) : undefined;
    const value = exception ? exception.getResponse() : this.value;
    const record = handler.runtime.executor.values.toRecord(
      this.run.call,
      value,
      exception ? undefined : handler.settings.type,
    );
    if (record.kind !== 'value') return record;
    const status = exception?.getStatus() ?? this.handlerHead.status;
    return {
      ...record,
      head: headSince(earlierHeaders, { ...this.handlerHead, status }),
      threw: exception !== undefined,
    };
  }
}
