// The path of every HTTP request: claim the key, and then replay, refuse or start the handler.
import type { OutgoingHttpHeaders } from 'node:http';
import { succeeds } from '../callbacks.js';
import type { Call, Origin } from '../engine/call.js';
import type { Execution, ExecutionOptions } from '../engine/execution.js';
import { DONE_FOR_NOW, type IdempotencyRecord } from '../engine/record.js';
import { codeOf, isRefusal } from '../errors.js';
import { decideOutcome } from './outcome.js';
import { ProtectedRequest, type FrameworkProbe } from './protected-request.js';
import {
  buildAcknowledgement,
  changeHttpReplay,
  decodeReplay,
  markReplay,
  type HttpReplay,
} from './response/replay.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import type { Route } from './route.js';

/** What Nest, the middleware and the Fastify plugin each do in their own way. */
export interface RequestDriver extends FrameworkProbe {
  /** What `transactions.current` and `onReplay` are given. */
  readonly context: unknown;
  /** What to report of a request that is refused before it has become a call. */
  origin(): Origin;
  /** The request as a call, or nothing if it has no key. */
  call(): Promise<Call | undefined>;
  /** False once nobody would take a result, so that the handler need not start. */
  isWaiting(): boolean;
  /** Called in place of `runHandler` or `replay`, when nobody is waiting. */
  giveUp?(): void;
  /** Starts the handler. If there is a `request`, it holds the key, and must be told how the handler ends. */
  runHandler(execution: Execution, request?: ProtectedRequest): void;
  replay(replay: HttpReplay): void;
  /** Answers with a refusal, or with an error from before the handler. */
  fail(error: unknown): void;
}

/** Serves one try at a request. `earlierHeaders` were set before the library saw it, so they are not recorded. */
export function serveRequest(
  route: Route,
  response: ResponseAdapter,
  earlierHeaders: OutgoingHttpHeaders,
  driver: RequestDriver,
): void {
  void new RequestServer(route, response, earlierHeaders, driver).serve();
}

class RequestServer implements ExecutionOptions {
  readonly transactional: boolean | undefined;
  readonly context: unknown;
  private call?: Call;
  private execution?: Execution;
  /** Set once the key is claimed. */
  private request?: ProtectedRequest;
  private hasReportedRefusal = false;

  constructor(
    private readonly route: Route,
    private readonly response: ResponseAdapter,
    private readonly earlierHeaders: OutgoingHttpHeaders,
    private readonly driver: RequestDriver,
  ) {
    this.transactional = route.transactional;
    this.context = driver.context;
  }

  async serve(): Promise<void> {
    const { route, response, driver } = this;
    let execution: Execution;
    try {
      this.call =
        (await driver.call()) ?? (await route.buildKeylessCall(this.context, driver.origin()));
      const begun = await route.engine.begin(this.call, this);
      if (begun.kind === 'replay') {
        const replay = decodeReplay(route, this.call as Call, begun.record);
        return this.sendReplay(
          route.onReplay ? await changeHttpReplay(route, response, replay, this.context) : replay,
        );
      }
      execution = this.execution = begun;
    } catch (error) {
      return this.refuse(error);
    }

    if (!driver.isWaiting()) {
      driver.giveUp?.();
      return void (await execution.release());
    }
    const { keyless } = execution;
    if (keyless && route.style === 'manualResponse') {
      const { raw } = response;
      raw.once('finish', () => void succeeds(keyless.noteResponse(raw.statusCode < 400)));
    }
    if (!execution.isProtected) return driver.runHandler(execution);

    const request = (this.request = new ProtectedRequest(
      route,
      execution,
      response,
      this.earlierHeaders,
      driver,
      (error) => this.reportRefusal(error),
    ));
    try {
      driver.runHandler(execution, request);
    } catch (error) {
      // A bare node:http handler threw. Nothing would have caught that without the library either.
      await request.handlerCrashed();
      throw error;
    }
  }

  private sendReplay(replay: HttpReplay): void {
    const { route, response, driver } = this;
    if (!driver.isWaiting()) return driver.giveUp?.();
    markReplay(response, replay, route.replayHeader);
    driver.replay(replay);
  }

  private async refuse(error: unknown): Promise<void> {
    const { webhook } = this.route;
    this.reportRefusal(error);
    // A webhook's sender reads only the status. It needs a 2xx to stop, even if the first response is lost.
    const isLate = webhook && codeOf(error) === 'IDEMPOTENCY_UNDONE';
    if (isLate) {
      this.route.hub.lost(
        `${this.route.name} acknowledged a delivery whose work was undone, and did not run it. ` +
          'No retry had finished the work within undoAfter. The sender will not retry, so handle the event by hand.',
      );
    }
    if (webhook && (isLate || (await this.wasHandled(error)))) {
      this.sendReplay(buildAcknowledgement(webhook));
    } else this.driver.fail(error);
  }

  /** Whether this refusal means that the work is done, and only its response is missing. */
  private async wasHandled(error: unknown): Promise<boolean> {
    if (!this.call) return false;
    const code = codeOf(error);
    if (code !== 'IDEMPOTENCY_RECORD_UNREADABLE') return code === 'IDEMPOTENCY_RESULT_UNAVAILABLE';
    // What could not be read may have been a step, or something that this library never wrote.
    const entry = await this.route.storeClient.get(this.call).catch(() => undefined);
    return entry?.state === 'completed';
  }

  /** Reports only the first. A handler that is refused a step may then lose its claim, which is a second. */
  private reportRefusal(error: unknown): void {
    if (this.hasReportedRefusal || !isRefusal(error)) return;
    this.hasReportedRefusal = true;
    this.route.hub.refused(error, this.driver.origin(), this.call);
  }

  // What the engine asks while the handler runs.

  /** The driver sees what a handler throws, but not what is thrown in the handler's callback. */
  onAttemptError(error: unknown): void {
    if (this.request?.answersFromCallback) this.reportRefusal(error);
  }

  /** A failure that the handler returns frees the key, so its work must not commit. */
  mayCommit(results: unknown[]): boolean {
    const { style, cacheable } = this.route;
    const value = this.returnedValue(results);
    // A charge is undone after a failure, so the order that it has paid for must not stay.
    const status = this.request?.handlerStatus() ?? this.response.raw.statusCode;
    if (this.execution?.followUps?.hasUndos && status >= 400) return false;
    const ending = { kind: 'returned', status: this.response.raw.statusCode, value } as const;
    const decision =
      this.request?.decideIfReturned(value) ?? decideOutcome({ style, ending }, cacheable);
    return decision.keep !== 'nothing' || (decision.status ?? 0) < 400;
  }

  /** The real response replaces this record once it is sent, so a value that cannot be kept is no fault. */
  encodeResults(results: unknown[]): IdempotencyRecord {
    if (this.request?.sendsOwnResponse) return DONE_FOR_NOW;
    try {
      return this.encodeValue(this.returnedValue(results));
    } catch {
      return DONE_FOR_NOW;
    }
  }

  /** The engine asks only for a request that holds its key. */
  encodeValue(value: unknown): IdempotencyRecord {
    return (this.request as ProtectedRequest).encodeValue(value);
  }

  /** `return res.status(500).send()` returns no value of the handler's own. */
  private returnedValue(results: unknown[]): unknown {
    const last = results.at(-1);
    return this.response.wraps(last) ? undefined : last;
  }
}
