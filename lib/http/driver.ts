import type { Call, Origin } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { HttpReplay } from './response/replay.js';

/** What Nest, the middleware and the Fastify plugin each do in their own way. */
export interface Driver<Request> {
  /** What `transactions.current` and `onReplay` are given. */
  readonly context: unknown;
  /** Whether the handler's errors go straight to the app's error handling, unseen by the driver. */
  readonly hidesHandlerErrors?: boolean;
  /** What to report of a request that is refused before it has become a call. */
  origin(): Origin;
  /** The request as a call, or nothing if it has no key. */
  call(): MaybeAsync<Call | undefined>;
  /** False once nobody would take a result, so that the handler need not start. */
  isWaiting(): boolean;
  /** Called in place of `runHandler` or `replay`, when nobody is waiting. */
  giveUp?(): void;
  /** Starts the handler. If there is a `request`, it holds the key, and must be told how the handler ends. */
  runHandler(execution: Execution, request?: Request): void;
  replay(replay: HttpReplay): void;
  /** Answers with a refusal, or with an error from before the handler. */
  fail(error: unknown): void;
  /** The key is recorded and the response has closed, so the try is no longer needed. */
  onFinished?(): void;
  /** Whether the client hung up before the app had read the body, which Node then throws away. */
  hasLostBody?(): boolean;
  /** Whether the app's interceptors have yet to end, and may still roll the work back. */
  hasOpenInterceptors?(): boolean;
  /** False while pipes run. */
  hasHandlerStarted(): boolean;
  /** Whether timeout middleware may have sent this status. */
  mayBeTimeout(status: number): boolean;
}
