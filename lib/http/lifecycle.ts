// The life of a request that holds its key. ARCHITECTURE.md has the diagram.
//
// The handler, the framework around it and the client's connection each end in their own time, and
// in any order. This machine waits until it is known what the key should remember.
import type { HandlerEnding, HandlerStyle } from './outcome.js';

export type LifecycleStage =
  /** The handler runs, and nothing has been sent. */
  | 'working'
  /** The handler runs, and is writing its own response. */
  | 'handlerWriting'
  /** The handler seems to have sent a failure, and still runs. Timeout middleware looks the same, so the key stays claimed. */
  | 'failureSent'
  /** The handler runs, but nobody waits for its result any more. */
  | 'callerTimedOut'
  /** The handler has ended. Its response is being written, or is about to be. */
  | 'responding'
  /**
   * As `responding`, but the client has hung up or has had another answer, so the response may never
   * be finished. If it is, it is recorded for the retry. The wait ends when the response falls silent.
   */
  | 'awaitingLateResponse'
  /**
   * The handler's callback is a lease late with its response. Until that comes, the key says "done,
   * result not kept". If the work may have failed or never begun, the key is left to become abandoned.
   */
  | 'overdue'
  /** The last stage. The key is completed or released, and the response's last bytes wait for that. */
  | 'recording';

/** Who wrote a response. `unknown` is either a callback of the handler's or timeout middleware. */
export type ResponseAuthor = 'handler' | 'framework' | 'other' | 'unknown';

export type InterceptorFailure = 'timeout' | 'error';

export interface LifecycleState {
  readonly stage: LifecycleStage;
  readonly ending?: HandlerEnding;
  /** Who is writing the response, once it has begun. */
  readonly author?: ResponseAuthor;
  /** Who answered the client early. What the handler writes from then on is recorded, but sent nowhere. */
  readonly sentEarlyBy?: ResponseAuthor;
  /** An interceptor failed after the handler had ended, so an exception filter answers next. */
  readonly hasInterceptorFailed?: boolean;
  /** That failure was no timeout, so the interceptor may have rolled the work back. */
  readonly isInDoubt?: boolean;
}

interface ResponseBegan {
  readonly type: 'response-began';
  readonly status: number;
  readonly mayBeTimeout: boolean;
  /** Pipes still run, so the handler cannot have written it. */
  readonly isBeforeHandler: boolean;
}

export type LifecycleEvent =
  | { readonly type: 'handler-ended'; readonly ending: HandlerEnding }
  /** The handler threw, and there is no framework to catch that and answer. */
  | { readonly type: 'handler-crashed' }
  /** The interceptors around the handler have given a result, failed or unsubscribed. */
  | { readonly type: 'caller-stopped-waiting'; readonly failure?: InterceptorFailure }
  /** An interceptor runs the handler again. `isUndone` if this try's transaction was rolled back. */
  | { readonly type: 'retried'; readonly isUndone?: boolean }
  | ResponseBegan
  | { readonly type: 'response-ended'; readonly isCacheable: boolean }
  /** A response has gone out to the client. */
  | { readonly type: 'response-sent' }
  /** The response that was awaited has been silent for too long. */
  | { readonly type: 'response-late' }
  /** It comes again after `handler-ended` if the client was gone by then. */
  | { readonly type: 'hang-up' };

/** Has the fields that every request sets, since a spread that adds a field is far slower than one that replaces it. */
export const START: LifecycleState = { stage: 'working', ending: undefined, author: undefined };

/** The state after an event. An event that means nothing at this stage changes nothing. */
export function transition(
  state: LifecycleState,
  event: LifecycleEvent,
  style: HandlerStyle,
): LifecycleState {
  if (state.stage === 'recording') return state;
  if (event.type === 'handler-crashed') {
    return { ...state, stage: 'recording', ending: { kind: 'threw' } };
  }
  return state.ending
    ? afterHandlerEnded(state, event, style)
    : whileHandlerRuns(state, event, style);
}

/** A hang-up changes nothing here: the handler runs on, and the retry gets its result. */
function whileHandlerRuns(
  state: LifecycleState,
  event: LifecycleEvent,
  style: HandlerStyle,
): LifecycleState {
  const { stage, author, sentEarlyBy } = state;
  switch (event.type) {
    case 'caller-stopped-waiting':
      return stage === 'working' ? { ...state, stage: 'callerTimedOut' } : state;
    case 'response-began':
      return isWrittenByHandler(state, event, style)
        ? { ...state, stage: 'handlerWriting', author: 'handler' }
        : { ...state, stage: 'callerTimedOut', author: 'other' };
    case 'response-ended':
      return { ...state, stage: event.isCacheable ? 'recording' : 'failureSent' };
    case 'response-sent':
      return sentEarlyBy ? state : { stage: 'callerTimedOut', sentEarlyBy: author ?? 'other' };
    case 'handler-ended': {
      const { ending } = event;
      // A response that the handler began before it threw will not be whole, so nothing waits for it.
      const awaitsResponse =
        stage === 'working' || (stage === 'handlerWriting' && ending.kind === 'returned');
      if (!awaitsResponse) return { ...state, ending, stage: 'recording' };
      return { ...state, ending, stage: sentEarlyBy ? 'awaitingLateResponse' : 'responding' };
    }
    default:
      return state;
  }
}

function afterHandlerEnded(
  state: LifecycleState,
  event: LifecycleEvent,
  style: HandlerStyle,
): LifecycleState {
  const { stage, ending, author, sentEarlyBy } = state;
  const withoutClient = stage === 'responding' ? 'awaitingLateResponse' : stage;
  const isCallback = answersFromCallback(state, style);
  switch (event.type) {
    case 'response-began':
      return { ...state, author: isCallback ? guessLateAuthor(state, event) : 'framework' };
    case 'response-ended':
      return { ...state, stage: 'recording' };
    case 'hang-up':
      return { ...state, stage: withoutClient };
    case 'response-sent':
      return sentEarlyBy ? state : { stage: withoutClient, ending, sentEarlyBy: author ?? 'other' };
    case 'response-late':
      return { ...state, stage: isCallback ? 'overdue' : 'recording' };
    case 'caller-stopped-waiting': {
      if (!event.failure) return state;
      const mayHaveUndone = event.failure === 'error' && ending?.kind === 'returned' && !isCallback;
      return { ...state, hasInterceptorFailed: true, isInDoubt: state.isInDoubt || mayHaveUndone };
    }
    case 'retried':
      // A try that failed, or was rolled back, frees the key for the next. One that succeeded keeps it.
      if (author || (ending?.kind === 'returned' && !event.isUndone)) return state;
      return { stage: 'recording', ending: { kind: 'notCounted' } };
    default:
      return state;
  }
}

/** Whether a response that begins while the handler runs is the handler's, and not a timeout's. */
function isWrittenByHandler(
  { stage, sentEarlyBy }: LifecycleState,
  { status, isBeforeHandler }: ResponseBegan,
  style: HandlerStyle,
): boolean {
  // Nobody else writes to a response that has been sent.
  if (sentEarlyBy) return true;
  if (stage === 'callerTimedOut') return status < 400 && style === 'manualResponse';
  return status < 400 || (style !== 'returns' && !isBeforeHandler);
}

/** Who writes a response that begins after the handler has left its answer to a callback. */
function guessLateAuthor(
  { ending, sentEarlyBy, hasInterceptorFailed }: LifecycleState,
  { status, mayBeTimeout }: ResponseBegan,
): ResponseAuthor {
  if (sentEarlyBy) return 'handler';
  if (hasInterceptorFailed && status >= 400) return 'other';
  const hadSetStatus = ending?.kind === 'returned' && ending.status === status;
  return mayBeTimeout && !hadSetStatus ? 'unknown' : 'handler';
}

/** The handler has returned, and it is still up to the handler to send the response. */
export function answersFromCallback({ ending }: LifecycleState, style: HandlerStyle): boolean {
  return style === 'manualResponse' && ending?.kind === 'returned';
}

/** The handler has left its answer to a callback, which has not begun it and may still be at work. */
export function awaitsCallback(state: LifecycleState, style: HandlerStyle): boolean {
  return answersFromCallback(state, style) && state.author !== 'handler';
}

/** The handler has ended or begun its response, and that response is still to be finished. */
export function awaitsResponseEnd({ stage, ending }: LifecycleState): boolean {
  return stage === 'handlerWriting' || (ending !== undefined && stage !== 'recording');
}

/** False until a response has begun, and for one that something else, such as a timeout, is writing. */
export function isResponseToRecord({ author }: LifecycleState): boolean {
  return author === 'handler' || author === 'framework';
}
