import type { OutgoingHttpHeaders } from 'node:http';
import { setImmediate } from 'node:timers/promises';
import type { HttpException } from '@nestjs/common';
import { refuse } from '../core/errors.js';
import { DONE, type IdempotencyRecord } from '../core/engine/record.js';
import type { Run } from '../core/engine/run.js';
import { after } from '../core/engine/timers.js';
import type { Handler } from '../core/identity/selectors.js';
import { replaceWithRefusal } from '../nest/http-exception.js';
import { isGone, statusOf } from './response/detach.js';
import type { LiveHead } from './response/head.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import type { ResponseRecorder } from './response/response-recorder.js';
import { Recording, type RecordingListener } from './response/recording.js';
import { RouteRecords } from './response/route-records.js';
import { isCacheable, judge, type Ending, type Verdict } from './outcome.js';

/** How long Nest's pipeline gets to write a result after a hang-up, before the value is kept instead. */
const PIPELINE_GRACE = 1000;

/** What timeout middleware answers. */
const TIMEOUT_STATUSES = new Set([408, 503, 504]);

/** Who wrote a response: the handler, Nest for the handler, or something that did not wait for it. */
type Author = 'handler' | 'nest' | 'other';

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
  private author?: Author;
  private recording!: Recording;
  private tap!: ResponseRecorder;
  /** An answer that looked like the handler's own, after which it ran on. */
  private earlyAnswer?: Recording;
  private chainLetGo = false;
  private detached = false;
  private mayHaveAnswered = false;
  private linger?: NodeJS.Timeout;
  private settled?: Promise<boolean>;
  private readonly ownsResponse: boolean;
  private readonly records: RouteRecords;

  constructor(
    private readonly handler: Handler,
    private readonly run: Run,
    private readonly outlet: ResponseAdapter,
    private readonly earlierHeaders: OutgoingHttpHeaders,
  ) {
    this.ownsResponse = handler.response === 'owns';
    this.records = new RouteRecords(handler, run.call, earlierHeaders);
    this.handlerHead = { status: outlet.raw.statusCode, headers: earlierHeaders };
    this.capture();
    // Before the handler's own listeners, which may end the response.
    outlet.raw.prependListener('close', () => this.onClose());
  }

  returned(value: unknown): void {
    // `return res.status(500).send()` returns no value of the handler's own.
    this.value = this.outlet.wraps(value) ? undefined : value;
    this.finish({ kind: 'returned', status: this.noteHandlerHead().status });
  }

  threw(error: unknown): void {
    this.noteHandlerHead();
    this.finish(this.entered ? { kind: 'threw', error } : { kind: 'not-entered' });
  }

  /** The interceptors above have stopped waiting. If the handler is still running, that is a timeout or a hang-up. */
  letGo(): void {
    if (this.ending) return;
    this.noteHandlerHead();
    this.chainLetGo = true;
  }

  /** A filter is about to answer, perhaps before a @Res() handler that has returned does. */
  chainFailed(): void {
    this.letGo();
    if (this.ownsResponse && this.ending?.kind === 'returned') this.chainLetGo = true;
  }

  /** An interceptor above tries again. A failed try frees the key, and any other keeps it. */
  async yieldToRetry(): Promise<void> {
    if (!this.ending || this.ending.kind === 'returned' || this.author) return;
    await (this.settled ??= this.store({ keep: 'nothing' }));
  }

  /** For `completeIn`: the value, with the head that the handler has set so far. */
  valueRecord(value: unknown): IdempotencyRecord {
    return this.records.ofValueOrThrow(value, this.noteHandlerHead());
  }

  onBegin({ status }: LiveHead): boolean {
    this.author = this.authorOf(status);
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
    if (this.settled || this.detached) return;
    this.earlyAnswer = this.author === 'handler' ? this.recording : undefined;
    this.detached = true;
    this.author = undefined;
    this.outlet.detach(this.handlerHead);
    this.capture();
    this.lingerIfUnheard();
  }

  onDropped(): void {
    const { runtime, settings } = this.handler;
    replaceWithRefusal(
      runtime,
      this.outlet,
      refuse.claimLost(settings.retryAfter),
      this.earlierHeaders,
    );
  }

  private capture(): void {
    this.recording = new Recording(this.handler.settings.maxResponseSize, this);
    this.tap = this.outlet.capture(this.recording);
  }

  private authorOf(status: number): Author {
    const { ending, ownsResponse, chainLetGo } = this;
    if (ending && !(ownsResponse && ending.kind === 'returned')) return 'nest';
    if (this.detached) return 'handler';
    if (ownsResponse && chainLetGo && status >= 400) return 'other';
    if (ownsResponse) {
      // The handler has returned and works on in a callback. This may be its answer, or a timeout's.
      this.mayHaveAnswered =
        ending?.kind === 'returned' &&
        ending.status !== status &&
        TIMEOUT_STATUSES.has(status) &&
        !isCacheable(this.handler, status);
      return this.mayHaveAnswered ? 'other' : 'handler';
    }
    return chainLetGo || (status >= 400 && !this.handler.response) ? 'other' : 'handler';
  }

  private noteHandlerHead(): LiveHead {
    if (!this.author) {
      this.handlerHead = { status: statusOf(this.outlet.raw), headers: this.outlet.headers() };
    }
    return this.handlerHead;
  }

  private finish(ending: Ending): void {
    this.ending = ending;
    if (this.author === 'handler') {
      if (!this.recording.isActive) return void this.settle();
      // Whatever a filter does to a response that has begun, it will not be whole.
      if (ending.kind !== 'returned') return void this.recording.end(false);
    } else if (this.chainLetGo || this.author === 'other' || this.detached) {
      // Nest will not write this result, or not where anyone reads it.
      return void this.settle();
    }
    this.lingerIfUnheard();
  }

  private onClose(): void {
    if (this.settled) return;
    this.recording.noteHangUp();
    this.tap.onClose();
    // A writer that waits for room would wait for good.
    if (this.recording.isActive && !this.recording.isOverLimit) this.outlet.raw.emit('drain');
    this.lingerIfUnheard();
  }

  /** With the client gone, a response may never be finished. It gets a while, and no longer. */
  private lingerIfUnheard(): void {
    if (
      this.settled ||
      this.linger ||
      !this.ending ||
      !(isGone(this.outlet.raw) || this.detached)
    ) {
      return;
    }
    const { lease } = this.handler.settings;
    if (!this.ownsResponse || this.ending.kind !== 'returned') {
      this.linger = after(Math.min(lease, PIPELINE_GRACE), () => void this.settle()).unref();
      return;
    }
    // Not settled: if the @Res() handler is only slow, its response will replace this.
    this.linger = after(lease, () => {
      // If it may have failed, its outcome is unknown, and the key is left to become abandoned.
      if (this.mayHaveAnswered) this.run.end();
      else void this.store({ keep: 'done' });
    }).unref();
  }

  private settle(): Promise<boolean> {
    clearTimeout(this.linger);
    return (this.settled ??= this.store(this.verdict()));
  }

  private verdict(): Verdict {
    const { ending, author, ownsResponse, handler } = this;
    const recording = author === 'handler' || author === 'nest' ? this.recording : this.earlyAnswer;
    const response = recording?.head && {
      status: recording.head.status,
      isWhole: recording.isWhole,
      byHandler: author !== 'nest',
      isEarly: recording === this.earlyAnswer,
    };
    const hasValue = this.value !== undefined;
    const facts = { ending, hasValue, response, ownsResponse, hungUp: isGone(this.outlet.raw) };
    return judge(facts, (status) => isCacheable(handler, status));
  }

  private async store(verdict: Verdict): Promise<boolean> {
    const { run } = this;
    if (verdict.keep === 'nothing') return run.release(verdict.status).then(() => true);

    const record = this.recordOf(verdict.keep);
    // What a transaction has committed gives way to nothing but a successful response.
    const isSuccess = record.kind === 'response' && !record.threw && record.head.status < 400;
    if (isSuccess || !(await run.mayBeCommitted())) return run.complete(record);
    return run.release().then(() => true);
  }

  private recordOf(keep: 'response' | 'value' | 'exception' | 'done'): IdempotencyRecord {
    const { records, recording, ending, handlerHead } = this;
    const error = ending?.kind === 'threw' ? ending.error : undefined;
    if (keep === 'response') {
      return records.ofResponse(recording, error !== undefined && this.author === 'nest');
    }
    if (keep === 'done' || recording.isOverLimit) return DONE;
    return keep === 'value'
      ? records.ofValue(this.value, handlerHead)
      : records.ofException(error as HttpException, handlerHead);
  }
}
