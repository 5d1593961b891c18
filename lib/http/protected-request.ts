import type { OutgoingHttpHeaders } from 'node:http';
import { scheduler } from 'node:timers/promises';
import type { Call } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import { DONE, FAILED, type IdempotencyRecord } from '../engine/record.js';
import { saysTryAgain } from '../errors.js';
import {
  answersFromCallback,
  awaitsCallback,
  awaitsResponseEnd,
  isResponseToRecord,
  START,
  transition,
  type InterceptorFailure,
  type LifecycleEvent,
  type LifecycleState,
} from './lifecycle.js';
import { decideOutcome, type Decision, type HandlerEnding } from './outcome.js';
import { isGone, isMarkedTimedOut, onceClosed } from './response/connection.js';
import { handlerStatus } from './response/detach.js';
import { sendRefusal } from './response/problem.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import { ResponseCapture, type ResponseListener } from './response/response-capture.js';
import type { ResponseRecorder } from './response/response-recorder.js';
import { ResponseTimer } from './response-timer.js';
import type { Route } from './route.js';

/** How long a framework gets to write a result after a hang-up, before the value is kept instead. */
const FRAMEWORK_GRACE = 1000;

/** A stream that has outgrown `maxResponseSize` gets this long to end, which saves a second write to the store. */
const OVERSIZE_GRACE = 1000;

/** What only the framework around the handler can tell. */
export interface FrameworkProbe {
  /** False while pipes run. */
  hasHandlerStarted(): boolean;
  /** Whether timeout middleware may have sent this status. */
  mayBeTimeout(status: number): boolean;
  /** Whether the client hung up before the app had read the body, which Node then throws away. */
  hasLostBody?(): boolean;
  /** Whether the app's interceptors have yet to end, and may still roll the work back. */
  hasOpenInterceptors?(): boolean;
  /** The store has answered and the response has closed. A driver that lets go of the request now spares the garbage collector. */
  onFinished?(): void;
}

/**
 * A request that holds its key. The driver, the response and a timer report events, which move it through
 * the stages in lifecycle.ts. At the last stage it completes or releases the key.
 */
export class ProtectedRequest implements ResponseListener {
  private state: LifecycleState = START;
  private readonly call: Call;
  private capture: ResponseCapture;
  private recorder: ResponseRecorder;
  /** Set at the last stage. Resolves once the store has answered, to whether the response may go out. */
  private stored?: Promise<boolean>;
  /** Its deadline is `maxRunTime`, when the claim would lapse and a retry would run the handler again. */
  private readonly timer: ResponseTimer;
  private isMarkedDone = false;

  constructor(
    private readonly route: Route,
    private readonly execution: Execution,
    private readonly response: ResponseAdapter,
    private readonly earlierHeaders: OutgoingHttpHeaders,
    private readonly framework: FrameworkProbe,
    private readonly reportRefusal: (error: unknown) => void,
  ) {
    this.call = execution.call as Call;
    this.timer = new ResponseTimer(this.call.policy.maxRunTime, (isSilent) =>
      this.onLate(isSilent),
    );
    this.capture = new ResponseCapture(response, earlierHeaders, route.maxResponseSize, this);
    this.recorder = response.startRecording(this.capture);
    onceClosed(response.raw, () => this.onClose());
  }

  // 1. What the driver reports.

  /** If this gives a promise, the interceptors must not get the result before it resolves. */
  handlerReturned(value?: unknown): Promise<void> | undefined {
    const hasCallerTimedOut = this.state.stage === 'callerTimedOut';
    const pending = this.execution.transaction.noteWorkEnded({ hasCallerTimedOut });
    this.handlerEnded({ kind: 'returned', status: this.capture.noteHandlerHead(), value });
    return pending;
  }

  handlerThrew(error: unknown, ending: HandlerEnding): void {
    this.reportRefusal(error);
    this.capture.noteHandlerHead();
    this.handlerEnded(ending);
  }

  private handlerEnded(ending: HandlerEnding): void {
    this.on({ type: 'handler-ended', ending });
    if (isGone(this.response.raw)) this.on({ type: 'hang-up' });
  }

  /** The handler threw, and nothing will answer for it. Resolves once the store knows. */
  async handlerCrashed(): Promise<void> {
    this.on({ type: 'handler-crashed' });
    await this.stored;
  }

  /** The handler has succeeded after a timeout, and Fastify will write nothing of its result. */
  resultWasDiscarded(): void {
    if (!this.stored && this.route.cacheable(handlerStatus(this.response.raw))) this.markDone();
  }

  callerStoppedWaiting(failure?: InterceptorFailure): void {
    if (!this.state.ending) this.capture.noteHandlerHead();
    this.on({ type: 'caller-stopped-waiting', failure });
  }

  /** Resolves when an interceptor's next try may ask for the key. */
  async beforeRetry(): Promise<void> {
    const isUndone = this.state.ending?.kind === 'returned' && (await this.execution.isUndone());
    this.on({ type: 'retried', isUndone });
    await this.stored;
  }

  // 2. What the response reports.

  onBegin(status: number): boolean {
    const mayBeTimeout = this.framework.mayBeTimeout(status) && !this.isCacheable(status);
    const isBeforeHandler = !this.framework.hasHandlerStarted();
    this.on({ type: 'response-began', status, mayBeTimeout, isBeforeHandler });
    return isResponseToRecord(this.state) && !this.stored;
  }

  onProgress(): void {
    this.restartTimer();
  }

  onEnd(status: number): Promise<boolean> {
    this.on({ type: 'response-ended', isCacheable: this.isCacheable(status) });
    // Most handlers return right after they have sent a failure. Wait a turn, to free the key before it goes out.
    return this.stored ?? scheduler.yield().then(() => this.stored ?? true);
  }

  onSent(): void {
    this.on({ type: 'response-sent' });
  }

  onDropped(): void {
    const refusal = this.execution.whyNotAnswered();
    this.reportRefusal(refusal);
    sendRefusal(this.response, refusal, this.route, this.earlierHeaders);
  }

  private onClose(): void {
    if (this.stored) return void this.stored.then(() => this.dispose());
    this.recorder.noteHangUp();
    this.on({ type: 'hang-up' });
  }

  private dispose(): void {
    this.capture.dispose();
    this.framework.onFinished?.();
  }

  // 3. The only place where the state changes.

  private on(event: LifecycleEvent): void {
    const before = this.state;
    const state = (this.state = transition(before, event, this.route.style));
    if (state === before) return;
    if (state.sentEarlyBy && !before.sentEarlyBy) this.switchToScratchResponse();
    this.restartTimer();
    if (state.stage === 'recording') this.stored = this.store();
    else if (state.stage === 'overdue' && before.stage !== 'overdue') this.giveUpOnCallback();
  }

  /** The client has been answered. The handler goes on with a response that is recorded, but sent nowhere. */
  private switchToScratchResponse(): void {
    this.response.detach(this.capture.handlerHead);
    this.capture = this.capture.startOver();
    this.recorder = this.response.startRecording(this.capture);
  }

  // 4. What the key remembers.

  private store(): Promise<boolean> {
    const decision = this.decide();
    return decision.keep === 'nothing'
      ? this.execution.release(decision.status)
      : this.execution.complete(this.buildRecord(decision), { isInDoubt: this.state.isInDoubt });
  }

  private decide(ending = this.state.ending): Decision {
    // The handler has returned another service's "still running" as its own result.
    if (ending?.kind === 'returned' && saysTryAgain(ending.value)) {
      return { keep: 'nothing', status: 409 };
    }
    const { style, webhook } = this.route;
    // After connect-timeout's mark, a failure that was sent is known not to be the handler's.
    const needsSuccess = webhook && !isMarkedTimedOut(this.response.raw);
    const facts = { style, ending, needsSuccess, response: this.capture.describe(this.state) };
    return decideOutcome(facts, (status) => this.isCacheable(status));
  }

  private isCacheable(status: number): boolean {
    if (!this.route.cacheable(status)) return false;
    // An error for a body that never arrived says nothing of the request that the retry will bring.
    return status < 400 || !(this.framework.hasLostBody?.() || this.capture.saysTryAgain());
  }

  private buildRecord({ keep }: Decision): IdempotencyRecord {
    const { capture, call } = this;
    const { ending, author } = this.state;
    const { values, type } = this.route;
    if (keep === 'response') {
      return capture.toRecord({ threw: author === 'framework' && ending?.kind !== 'returned' });
    }
    let record: IdempotencyRecord = DONE;
    if (!capture.isOverLimit && keep === 'value' && ending?.kind === 'returned') {
      record = capture.withHandlerHead(values.toRecord(call, ending.value, type));
    } else if (!capture.isOverLimit && keep === 'error' && ending?.kind === 'threwHttpError') {
      record = capture.withHandlerHead(values.toRecord(call, ending.body), ending.status);
    }
    return record.kind === 'done' && this.hasFailed() ? FAILED : record;
  }

  private hasFailed(): boolean {
    const { ending } = this.state;
    const response = this.capture.describe(this.state);
    if (response?.byHandler) return response.status >= 400;
    return ending?.kind === 'returned' ? ending.status >= 400 : ending?.kind !== 'threwAtHangUp';
  }

  // 5. A response that is late.

  private restartTimer(): void {
    const { timer, capture, mayMarkDone } = this;
    if (mayMarkDone && capture.isOverLimit) {
      timer.limitTo(capture.isDeclaredOverLimit ? 0 : OVERSIZE_GRACE);
    }
    timer.restart(this.allowedSilence(), { hasDeadline: mayMarkDone });
  }

  private allowedSilence(): number {
    const { lease } = this.route;
    if (this.state.stage === 'awaitingLateResponse') {
      return this.answersFromCallback ? lease : Math.min(lease, FRAMEWORK_GRACE);
    }
    // A handler that still runs may take its time between chunks.
    return this.state.ending && this.mayMarkDone ? lease : Infinity;
  }

  private onLate(isSilent: boolean): void {
    const hasNoClient = this.state.stage === 'awaitingLateResponse';
    const awaitsInterceptors =
      this.framework.hasOpenInterceptors?.() && !this.execution.signal.aborted;
    if (hasNoClient && isSilent && !awaitsInterceptors) return this.on({ type: 'response-late' });
    if (this.mayMarkDone && this.hasSucceeded()) this.markDone();
    if (hasNoClient) this.timer.restart(this.allowedSilence(), { hasDeadline: false });
  }

  /** Not while a callback has sent nothing, since it may have done nothing. */
  private get mayMarkDone(): boolean {
    const { state, route } = this;
    return !this.isMarkedDone && awaitsResponseEnd(state) && !awaitsCallback(state, route.style);
  }

  /** Whether the work must not run again, even if its response is never finished. */
  private hasSucceeded(): boolean {
    const { ending, author, isInDoubt } = this.state;
    const mayRollBack = ending
      ? isInDoubt || (author !== 'handler' && this.framework.hasOpenInterceptors?.())
      : this.execution.tx !== undefined;
    return !mayRollBack && this.decide().keep !== 'nothing';
  }

  /** Records "done, result not kept". If the response is finished after all, its record replaces that. */
  private markDone(): void {
    if (!this.isMarkedDone) void this.execution.markDone();
    this.isMarkedDone = true;
  }

  /** Marks the key as done if the work has probably taken effect. Otherwise lets it become abandoned. */
  private giveUpOnCallback(): void {
    const { state, route } = this;
    const hasSentNothing = awaitsCallback(state, route.style);
    const mayHaveTimedOut = state.sentEarlyBy === 'unknown';
    const countsAsDone = hasSentNothing
      ? !mayHaveTimedOut && !this.framework.hasLostBody?.()
      : this.hasSucceeded();
    // "Done" would end a sender's retries, and the callback may yet fail. So the claim stays, up to `maxRunTime`.
    if (countsAsDone && hasSentNothing && route.webhook) return;
    if (countsAsDone || this.isMarkedDone) return this.markDone();

    this.execution.stopRenewing();
    if (!mayHaveTimedOut) return;
    const { origin } = this.call;
    route.warnOnce(
      `A request to ${origin.route ?? origin.process} was answered with a timeout's status, and its handler gave no other answer within ` +
        'one lease. Its key becomes abandoned, as after a crash, so onAbandoned decides whether a retry runs. ' +
        'In Nest, await the work in the handler. Otherwise raise lease.',
    );
  }

  // 6. What steps and transactions ask, before the request is over.

  get answersFromCallback(): boolean {
    return answersFromCallback(this.state, this.route.style);
  }

  get sendsOwnResponse(): boolean {
    return this.route.style === 'manualResponse' || this.state.author === 'handler';
  }

  /** The one that the handler has set, whatever a timeout has answered. */
  handlerStatus(): number {
    const response = this.capture.describe(this.state);
    return response?.byHandler ? response.status : this.capture.noteHandlerHead();
  }

  /** What the key would remember if the handler returned this value now. */
  decideIfReturned(value: unknown): Decision {
    return this.decide({ kind: 'returned', status: this.capture.noteHandlerHead(), value });
  }

  /** The record of a value, with the status and the headers that are set now. Throws if it cannot be kept. */
  encodeValue(value: unknown): IdempotencyRecord {
    const { values, type } = this.route;
    this.capture.noteHandlerHead();
    return this.capture.withHandlerHead(values.encode(this.call, value, type));
  }
}
