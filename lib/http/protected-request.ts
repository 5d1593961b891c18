import type { OutgoingHttpHeaders } from 'node:http';
import { scheduler } from 'node:timers/promises';
import type { Call } from '../engine/call.js';
import { DONE_FOR_NOW, type IdempotencyRecord, type KeptRecord } from '../engine/record.js';
import { startTimer } from '../time.js';
import type { Execution, ExecutionOptions } from '../engine/execution.js';
import { isRefusal, refuse, saysTryAgain, type Refusal } from '../errors.js';
import { isAnswerToRecord, recordOf, responseFactsOf } from './captured.js';
import type { Driver } from './driver.js';
import {
  answersFromCallback,
  awaitsCallback,
  awaitsResponseEnd,
  START,
  transition,
  type RequestEvent,
  type InterceptorFailure,
  type RequestState,
} from './lifecycle.js';
import { decideOutcome, type Decision, type HandlerEnding } from './outcome.js';
import { changedReplay } from './response/changed-replay.js';
import { isGone, onceClosed } from './response/connection.js';
import { statusOf } from './response/detach.js';
import type { LiveHead } from './response/head.js';
import { sendRefusal } from './response/problem.js';
import type { RecordingListener } from './response/recording.js';
import { markReplay, openReplay, type HttpReplay } from './response/replay.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import { ResponseCapture } from './response/response-capture.js';
import { ResponseDeadline } from './response-deadline.js';
import type { Route } from './route.js';
import { acknowledgementOf, wasHandled } from './webhook-answers.js';

/** How long a framework gets to write a result after a hang-up, before the value is kept instead. */
const FRAMEWORK_GRACE = 1000;

/** A stream that has outgrown `maxResponseSize` gets this long to end, which saves a second write to the store. */
const OVERSIZE_GRACE = 1000;

/** The handler has returned another service's "still running" as its own result. */
const PASSED_ON: Decision = { keep: 'nothing', status: 409 };

/** What a request has while it holds its key. */
interface Holding {
  readonly execution: Execution;
  readonly capture: ResponseCapture;
  readonly deadline: ResponseDeadline;
  /** Takes the store's answer. */
  readonly finish: (mayAnswer: Promise<boolean>) => void;
}

/** Takes one request through the stages in lifecycle.ts, and does what each stage calls for. */
export class ProtectedRequest implements ExecutionOptions, RecordingListener {
  readonly transactional: boolean | undefined;
  readonly context: unknown;
  private state: RequestState = START;
  private call!: Call;
  private holding!: Holding;
  private lingerTimer?: NodeJS.Timeout;
  private markedDone?: Promise<void>;
  private refusal?: Refusal;
  /** Resolves once the store has answered, to whether this request's response may go out. */
  private readonly finished: Promise<boolean>;

  constructor(
    private readonly route: Route,
    private readonly response: ResponseAdapter,
    private readonly earlierHeaders: OutgoingHttpHeaders,
    private readonly driver: Driver<ProtectedRequest>,
  ) {
    this.transactional = route.transactional;
    this.context = driver.context;
    this.finished = this.serve();
  }

  // What a driver reports.

  /** If this gives a promise, the interceptors above must not get the result before it resolves. */
  handlerReturned(value?: unknown): Promise<void> | undefined {
    const { capture, execution } = this.holding;
    const pending = execution.transaction.noteWorkEnded({
      hasCallerTimedOut: this.state.stage === 'unheard',
    });
    this.handlerEnded({ kind: 'returned', status: capture.noteHandlerHead(), value });
    return pending;
  }

  handlerThrew(error: unknown, ending: HandlerEnding): void {
    this.reportRefusal(error);
    this.holding.capture.noteHandlerHead();
    this.handlerEnded(ending);
  }

  /** The handler has ended well, but its server will write nothing of that. */
  resultWasDiscarded(): void {
    if (this.isDecided || !this.route.cacheable(statusOf(this.response.raw))) return;
    this.markedDone ??= this.holding.execution.markDone();
  }

  callerStoppedWaiting(failure?: InterceptorFailure): void {
    if (!this.state.ending) this.holding.capture.noteHandlerHead();
    this.on({ type: 'caller-stopped-waiting', failure });
  }

  /** Resolves when another try may ask for the key. */
  async beforeRetry(): Promise<void> {
    const isUndone =
      this.state.ending?.kind === 'returned' && (await this.holding.execution.isUndone());
    this.on({ type: 'retried', isUndone });
    if (this.state.stage === 'recording') await this.finished;
  }

  // What the engine asks.

  onAttemptError(error: unknown): void {
    if (this.driver.hidesHandlerErrors) this.reportRefusal(error);
  }

  /** A failure that the handler returns frees the key, so its work must not commit. */
  mayCommit(emitted: unknown[]): boolean {
    const isClaimed = this.state.stage !== 'unprotected';
    const status = isClaimed
      ? this.holding.capture.noteHandlerHead()
      : this.response.raw.statusCode;
    const ending = { kind: 'returned', status, value: this.valueIn(emitted) } as const;
    const { style, cacheable } = this.route;
    const decision = isClaimed ? this.decide(ending) : decideOutcome({ style, ending }, cacheable);
    return decision.keep !== 'nothing' || (decision.status ?? 0) < 400;
  }

  /** The real response replaces this once it is sent, so a value that cannot be kept is no fault. */
  encodeResults(emitted: unknown[]): IdempotencyRecord {
    if (this.route.style === 'manualResponse' || this.state.author === 'handler')
      return DONE_FOR_NOW;
    try {
      return this.encodeValue(this.valueIn(emitted));
    } catch {
      return DONE_FOR_NOW;
    }
  }

  encodeValue(value: unknown): IdempotencyRecord {
    const { capture } = this.holding;
    capture.noteHandlerHead();
    return capture.withHead(this.route.values.encode(this.call, value, this.route.type));
  }

  // What the response reports.

  onBegin({ status }: LiveHead): boolean {
    const mayBeTimeout = this.driver.mayBeTimeout(status) && !this.isCacheable(status);
    this.on({
      type: 'response-began',
      status,
      mayBeTimeout,
      isBeforeHandler: !this.driver.hasHandlerStarted(),
    });
    return isAnswerToRecord(this.state) && !this.isDecided;
  }

  onProgress(): void {
    this.lingerTimer?.refresh();
    this.updateDeadline();
  }

  onEnd(): Promise<boolean> {
    const { status } = this.holding.capture.current.head as LiveHead;
    this.on({ type: 'response-ended', isCacheable: this.isCacheable(status) });
    if (this.isDecided) return this.finished;
    // Most handlers return right after they have sent a failure. Then the key is freed before it goes out.
    return scheduler.yield().then(() => (this.isDecided ? this.finished : true));
  }

  onSent(): void {
    this.on({ type: 'response-sent' });
  }

  onDropped(): void {
    const refusal = refuse.claimLost(this.call.policy.retryAfter);
    this.reportRefusal(refusal);
    sendRefusal(this.response, refusal, this.route, this.earlierHeaders);
  }

  private async serve(): Promise<boolean> {
    try {
      const execution = await this.begin();
      return execution !== undefined && (await this.run(execution));
    } finally {
      this.on({ type: 'stored' });
    }
  }

  /** Gives nothing if the request has been answered with a replay or a refusal. */
  private async begin(): Promise<Execution | undefined> {
    try {
      const call = await this.driver.call();
      if (call) this.call = call;
      const begun = await this.route.engine.begin(call, this);
      if (begun.kind === 'execution') return begun;
      await this.replay(begun.record);
    } catch (error) {
      await this.turnAway(error);
    }
    return undefined;
  }

  /** Starts the handler. Resolves once the key is completed or released, to whether the response may go out. */
  private async run(execution: Execution): Promise<boolean> {
    const { driver, response } = this;
    if (!driver.isWaiting()) {
      this.on({ type: 'admitted', to: 'refused' });
      driver.giveUp?.();
      return execution.release();
    }
    if (!execution.isProtected) {
      this.on({ type: 'admitted', to: 'unprotected' });
      driver.runHandler(execution);
      return true;
    }
    try {
      return await new Promise((finish) => {
        const limit = this.route.maxResponseSize;
        const capture = new ResponseCapture(response, this.earlierHeaders, limit, this);
        const deadline = new ResponseDeadline(this.call.policy.maxRunTime, () => this.markIfDone());
        this.holding = { execution, capture, deadline, finish };
        onceClosed(response.raw, () => this.onClose());
        this.on({ type: 'admitted', to: 'working' });
        driver.runHandler(execution, this);
      });
    } catch (error) {
      await execution.release();
      if (isRefusal(error)) return false;
      // A bare node:http handler threw. Nothing would have caught that without the library either.
      throw error;
    }
  }

  private async replay(record: KeptRecord): Promise<void> {
    const { route, response } = this;
    const opened = openReplay(route, this.call, record);
    this.sendReplay(
      route.onReplay ? await changedReplay(route, response, opened, this.context) : opened,
    );
  }

  private async turnAway(error: unknown): Promise<void> {
    const { webhook, storeClient } = this.route;
    this.reportRefusal(error);
    if (webhook && this.call && (await wasHandled(storeClient, this.call, error))) {
      return this.sendReplay(acknowledgementOf(webhook));
    }
    this.on({ type: 'admitted', to: 'refused' });
    this.driver.fail(error);
  }

  private sendReplay(replay: HttpReplay): void {
    const { route, response, driver } = this;
    if (driver.isWaiting()) {
      markReplay(response, replay, route.replayHeader);
      driver.replay(replay);
    } else {
      driver.giveUp?.();
    }
    this.on({ type: 'admitted', to: 'replayed' });
  }

  /** Only the first, since the answer to a handler's refusal may be dropped for another. */
  private reportRefusal(error: unknown): void {
    if (this.refusal || !isRefusal(error)) return;
    this.refusal = error;
    this.route.hub.refused(error, this.driver.origin(), this.call);
  }

  private handlerEnded(ending: HandlerEnding): void {
    this.on({ type: 'handler-ended', ending });
    if (isGone(this.response.raw)) this.on({ type: 'hang-up' });
  }

  private onClose(): void {
    if (!this.isDecided) {
      this.holding.capture.noteHangUp();
      this.on({ type: 'hang-up' });
    } else if (this.state.stage === 'recorded') {
      // Node's request and response outlive the young collections, and so would all that they refer to.
      this.holding.capture.stop();
      this.driver.onFinished?.();
    }
  }

  /** The only place where the state changes. */
  private on(event: RequestEvent): void {
    const before = this.state;
    const state = (this.state = transition(before, event, this.route.style));
    if (state.answeredBy && !before.answeredBy) this.holding.capture.detach();
    if (state !== before && before.stage !== 'claiming') this.updateDeadline();
    if (state.stage === before.stage) return;

    clearTimeout(this.lingerTimer);
    this.lingerTimer = undefined;
    if (state.stage === 'lingering') {
      const { lease, style } = this.route;
      const wait = answersFromCallback(state, style) ? lease : Math.min(lease, FRAMEWORK_GRACE);
      this.lingerTimer = startTimer(wait, () => this.endLingering()).unref();
    } else if (state.stage === 'overdue') {
      this.giveUpWaiting();
    } else if (state.stage === 'recording') {
      const decision = this.decide();
      const { capture, execution, finish } = this.holding;
      if (decision.keep === 'nothing') return finish(execution.release(decision.status));
      const record = recordOf(decision, state, capture, this.route, this.call);
      finish(execution.complete(record, { isInDoubt: state.isInDoubt }));
    }
  }

  private endLingering(): void {
    const isTooSoon = this.driver.hasOpenInterceptors?.() && !this.holding.execution.signal.aborted;
    if (isTooSoon) this.lingerTimer?.refresh();
    else this.on({ type: 'wait-over' });
  }

  private updateDeadline(): void {
    const { state, route } = this;
    const { capture, deadline } = this.holding;
    // A callback that has sent nothing may have done nothing.
    const isDue = awaitsResponseEnd(state) && !awaitsCallback(state, route.style);
    if (this.markedDone || !isDue) return deadline.stop();
    const { isOverLimit, isDeclaredOverLimit } = capture.current;
    if (isOverLimit) deadline.limitTo(isDeclaredOverLimit ? 0 : OVERSIZE_GRACE);
    deadline.restart(state.ending ? route.lease : Infinity);
  }

  /** Whether the work must not run again, even if its response is never finished. */
  private countsAsDone(): boolean {
    const { state } = this;
    if (awaitsCallback(state, this.route.style)) {
      return state.answeredBy !== 'unknown' && !this.driver.hasLostBody?.();
    }
    const mayRollBack = state.ending
      ? state.isInDoubt || (state.author !== 'handler' && this.driver.hasOpenInterceptors?.())
      : this.holding.execution.tx !== undefined;
    return !mayRollBack && this.decide().keep !== 'nothing';
  }

  /** The response goes on. If it is finished after all, its record replaces this one. */
  private markIfDone(): void {
    if (this.countsAsDone()) this.markedDone ??= this.holding.execution.markDone();
  }

  private giveUpWaiting(): void {
    // "Done" would end a sender's retries, and the callback may yet fail. So the claim stays, up to `maxRunTime`.
    if (this.route.webhook && awaitsCallback(this.state, this.route.style) && this.countsAsDone()) {
      return;
    }
    this.markIfDone();
    if (this.markedDone) return;
    this.holding.execution.stopRenewing();
    if (this.state.answeredBy !== 'unknown') return;
    const { route, process } = this.call.origin;
    this.route.warnOnce(
      `A request to ${route ?? process} was answered with a timeout's status, and its handler gave no other answer within ` +
        'one lease. Its key becomes abandoned. In Nest, await the work in the handler. Otherwise raise lease.',
    );
  }

  private isCacheable(status: number): boolean {
    if (!this.route.cacheable(status)) return false;
    // An error for a body that never arrived says nothing of the request that the retry will bring.
    return status < 400 || !(this.driver.hasLostBody?.() || this.holding.capture.saysTryAgain());
  }

  private get isDecided(): boolean {
    return this.state.stage === 'recording' || this.state.stage === 'recorded';
  }

  private valueIn(emitted: unknown[]): unknown {
    const last = emitted.at(-1);
    return this.response.wraps(last) ? undefined : last;
  }

  private decide(ending = this.state.ending): Decision {
    if (ending?.kind === 'returned' && saysTryAgain(ending.value)) return PASSED_ON;
    const response = responseFactsOf(this.state, this.holding.capture);
    const { style, webhook } = this.route;
    // connect-timeout leaves this mark, so its failure is known not to be the handler's.
    const { timedout } = this.response.raw.req as { timedout?: boolean };
    const facts = { style, ending, response, needsSuccess: webhook && !timedout };
    return decideOutcome(facts, (status) => this.isCacheable(status));
  }
}
