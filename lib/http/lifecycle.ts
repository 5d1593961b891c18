// The life of a protected request. docs/reference/architecture.md has the diagram.
//
// The handler, the framework above it and the client's connection each end in their own time, and
// in any order. This machine waits until it is known what the key should remember. Until then a
// retry gets a 409, unless a success takes so long to send that response-deadline.ts steps in.
//
// A handler whose style is `owns` sends the response itself: a @Res() handler, or any outside Nest.
import type { HandlerEnding, HandlerStyle } from './outcome.js';

export type RequestStage =
  /** The store is being asked for the key. */
  | 'claiming'
  /** The handler runs, and nothing has been sent. */
  | 'working'
  /** The handler runs, and is writing its own response. */
  | 'answering'
  /** The handler has sent a failure, and still runs. Timeout middleware looks the same, so the key stays claimed. */
  | 'answered'
  /** The handler runs, but nobody waits for its result, as after a timeout. */
  | 'unheard'
  /** The handler has ended. Its response is being written, or is about to be. */
  | 'responding'
  /**
   * As `responding`, but the client has hung up or has had another answer, so the response may
   * never be finished. If it is, it is recorded as usual, and the retry gets it. A piped stream is
   * not, since Node stops piping at a hang-up: it ends at once as broken, and the retry gets a 410.
   * A timer, which each chunk restarts, ends the wait: after a second, or after one lease if the
   * handler answers from a callback.
   */
  | 'lingering'
  /**
   * That callback is a lease late, and may never come. Until it does, the key says "done, result not
   * kept". If the work may have failed or never begun, the key is left to become abandoned instead.
   */
  | 'overdue'
  /**
   * `decideOutcome` has chosen what the key remembers, and the store is being told. A whole response
   * is kept as its bytes. Failing that, the handler's value is kept, or else "done, result not kept".
   * The response's last bytes are held back until the store has answered.
   */
  | 'recording'
  // A request ends in one of these, unless it stays overdue.
  | 'recorded'
  | 'replayed'
  | 'refused'
  | 'unprotected';

/** Who wrote a response. `unknown` is either a callback of the handler's or timeout middleware. */
export type Author = 'handler' | 'framework' | 'other' | 'unknown';

export type InterceptorFailure = 'timeout' | 'error';

export interface RequestState {
  readonly stage: RequestStage;
  readonly ending?: HandlerEnding;
  /** Who is writing the response, once it has begun. */
  readonly author?: Author;
  /** Who answered the client early. What the handler writes from then on is recorded, but sent nowhere. */
  readonly answeredBy?: Author;
  /** An interceptor failed after the handler had returned, so an exception filter answers next. */
  readonly isFilterNext?: boolean;
  /** That failure was no timeout, so the interceptor may have rolled the work back. */
  readonly isInDoubt?: boolean;
}

export type RequestEvent =
  | { readonly type: 'admitted'; readonly to: 'working' | 'replayed' | 'refused' | 'unprotected' }
  | { readonly type: 'handler-ended'; readonly ending: HandlerEnding }
  /** The interceptors above the handler have given a result, failed or unsubscribed. */
  | { readonly type: 'caller-stopped-waiting'; readonly failure?: InterceptorFailure }
  /** An interceptor runs the handler again. */
  | { readonly type: 'retried'; readonly isUndone?: boolean }
  | {
      readonly type: 'response-began';
      readonly status: number;
      readonly mayBeTimeout: boolean;
      readonly isBeforeHandler: boolean;
    }
  | { readonly type: 'response-ended'; readonly isCacheable: boolean }
  /** A response has gone out to the client before the key's outcome was known. */
  | { readonly type: 'response-sent' }
  /** It comes again after `handler-ended` if the client was gone by then. */
  | { readonly type: 'hang-up' }
  | { readonly type: 'wait-over' }
  | { readonly type: 'stored' };

export const START: RequestState = { stage: 'claiming' };

/** The state after an event. An event that means nothing at this stage changes nothing. */
export function transition(
  state: RequestState,
  event: RequestEvent,
  style: HandlerStyle,
): RequestState {
  switch (state.stage) {
    case 'claiming':
      return event.type === 'admitted' ? change(START, { stage: event.to }) : state;
    case 'working':
    case 'answering':
    case 'answered':
    case 'unheard':
      return whileHandlerRuns(state, event, style);
    case 'responding':
    case 'lingering':
    case 'overdue':
      return afterHandlerEnded(state, event, style);
    case 'recording':
      return event.type === 'stored' ? change(state, { stage: 'recorded' }) : state;
    default:
      return state;
  }
}

/** A hang-up changes nothing here: the handler runs on, and the retry gets its result. */
function whileHandlerRuns(
  state: RequestState,
  event: RequestEvent,
  style: HandlerStyle,
): RequestState {
  const { stage, answeredBy } = state;
  switch (event.type) {
    case 'caller-stopped-waiting':
      return stage === 'working' ? change(state, { stage: 'unheard' }) : state;
    case 'response-began':
      return isHandlersOwn(state, event, style)
        ? change(state, { stage: 'answering', author: 'handler' })
        : change(state, { stage: 'unheard', author: 'other' });
    case 'response-ended':
      return change(state, { stage: event.isCacheable ? 'recording' : 'answered' });
    case 'response-sent':
      return answeredBy
        ? state
        : change(START, { stage: 'unheard', answeredBy: state.author ?? 'other' });
    case 'handler-ended': {
      const { ending } = event;
      // A response that the handler began before it threw will not be whole, so nothing waits for it.
      const awaitsResponse =
        stage === 'working' || (stage === 'answering' && ending.kind === 'returned');
      if (!awaitsResponse) return change(state, { ending, stage: 'recording' });
      return change(state, { ending, stage: answeredBy ? 'lingering' : 'responding' });
    }
    default:
      return state;
  }
}

function afterHandlerEnded(
  state: RequestState,
  event: RequestEvent,
  style: HandlerStyle,
): RequestState {
  const { stage, ending, author, answeredBy } = state;
  const nobodyReads = stage === 'responding' ? 'lingering' : stage;
  switch (event.type) {
    case 'response-began':
      return change(state, {
        author: answersFromCallback(state, style) ? authorOfLateAnswer(state, event) : 'framework',
      });
    case 'response-ended':
      return change(state, { stage: 'recording' });
    case 'hang-up':
      return change(state, { stage: nobodyReads });
    case 'response-sent':
      return answeredBy
        ? state
        : change(START, { stage: nobodyReads, ending, answeredBy: author ?? 'other' });
    case 'wait-over':
      return change(state, { stage: answersFromCallback(state, style) ? 'overdue' : 'recording' });
    case 'caller-stopped-waiting':
      if (!event.failure) return state;
      return change(state, {
        isFilterNext: true,
        isInDoubt:
          event.failure === 'error' && ending?.kind === 'returned' && style !== 'manualResponse',
      });
    case 'retried':
      // A try that failed, or was rolled back, frees the key for the next. One that succeeded keeps it.
      if (author || (ending?.kind === 'returned' && !event.isUndone)) return state;
      return change(START, { stage: 'recording', ending: { kind: 'notCounted' } });
    default:
      return state;
  }
}

/** The handler has returned, and it is still up to the handler to send the response. */
export function answersFromCallback({ ending }: RequestState, style: HandlerStyle): boolean {
  return style === 'manualResponse' && ending?.kind === 'returned';
}

/** Whether the handler has ended or begun its answer, and the response is still to be finished. */
export function awaitsResponseEnd({ stage }: RequestState): boolean {
  return (
    stage === 'answering' || stage === 'responding' || stage === 'lingering' || stage === 'overdue'
  );
}

/** The handler has left its answer to a callback, which has not begun it and may still be at work. */
export function awaitsCallback(state: RequestState, style: HandlerStyle): boolean {
  return answersFromCallback(state, style) && state.author !== 'handler';
}

/** Whether a response that begins while the handler runs is the handler's, and not a timeout's. */
function isHandlersOwn(
  { stage, answeredBy }: RequestState,
  { status, isBeforeHandler }: { status: number; isBeforeHandler: boolean },
  style: HandlerStyle,
): boolean {
  // Nobody else writes to a response that has been sent.
  if (answeredBy) return true;
  if (stage === 'unheard') return status < 400 && style === 'manualResponse';
  return status < 400 || (style !== 'returns' && !isBeforeHandler);
}

function authorOfLateAnswer(
  { ending, answeredBy, isFilterNext }: RequestState,
  { status, mayBeTimeout }: { status: number; mayBeTimeout: boolean },
): Author {
  if (answeredBy) return 'handler';
  if (isFilterNext && status >= 400) return 'other';
  const hadSetStatus = ending?.kind === 'returned' && ending.status === status;
  return mayBeTimeout && !hadSetStatus ? 'unknown' : 'handler';
}

/** Spelt out, since a spread that adds fields is slow, and a request changes state several times. */
function change(state: RequestState, changes: Partial<RequestState>): RequestState {
  return {
    stage: changes.stage ?? state.stage,
    ending: changes.ending ?? state.ending,
    author: changes.author ?? state.author,
    answeredBy: changes.answeredBy ?? state.answeredBy,
    isFilterNext: changes.isFilterNext ?? state.isFilterNext,
    isInDoubt: changes.isInDoubt || state.isInDoubt,
  };
}
