/** How a handler's own code ended. */
export type HandlerEnding =
  /** `status` is the one that it had set by then. */
  | { readonly kind: 'returned'; readonly status: number; readonly value?: unknown }
  /** It threw an error that has a status, such as an HttpException. */
  | { readonly kind: 'threwHttpError'; readonly status: number; readonly body?: unknown }
  /** It was streaming its response, and threw because the client hung up. */
  | { readonly kind: 'threwAtHangUp' }
  /** It threw any other error. */
  | { readonly kind: 'threw' }
  /** A pipe or this library refused the request, or an interceptor tries it again. */
  | { readonly kind: 'notCounted' };

/** How a handler answers. */
export type HandlerStyle =
  | 'returns'
  /** It returns a value, and may also touch the response: `@Res({ passthrough: true })`. */
  | 'passthrough'
  /** It sends the response itself: a `@Res()` handler, or any handler outside Nest. */
  | 'manualResponse';

export interface ResponseFacts {
  readonly status: number;
  /** It ended unbroken, and within `maxResponseSize`. */
  readonly isWhole: boolean;
  /** The handler wrote it, and not the framework for the handler. */
  readonly byHandler: boolean;
  /** The handler ran on after it was sent. */
  readonly isEarly: boolean;
}

/** What is known once a request is over. */
export interface RequestFacts {
  readonly style: HandlerStyle;
  /** "Done" is answered with a 2xx, as on a webhook, so work that may have failed must run again. */
  readonly needsSuccess?: boolean;
  /** Undefined if the handler has answered and is still running. */
  readonly ending?: HandlerEnding;
  /** Undefined if there was no response, or something else sent it while the handler ran. */
  readonly response?: ResponseFacts;
}

export type Decision =
  /** `error` keeps the body of a thrown error that no filter got to write. */
  | { readonly keep: 'response' | 'value' | 'error' | 'done' }
  /** `status` is the one that was not cacheable. */
  | { readonly keep: 'nothing'; readonly status?: number };

/** What a key remembers. The handler's own status decides, and a later failure never frees the key. */
export function decideOutcome(
  { style, needsSuccess, ending, response }: RequestFacts,
  cacheable: (status: number) => boolean,
): Decision {
  const keepIf = (status: number, keep: Decision['keep']): Decision =>
    cacheable(status) ? { keep } : { keep: 'nothing', status };

  if (response?.byHandler) {
    const { status, isWhole, isEarly } = response;
    const decision = keepIf(status, isWhole && !isEarly ? 'response' : 'done');
    if (decision.keep !== 'nothing' || style === 'manualResponse' || ending?.kind !== 'returned') {
      return decision;
    }
    // This 503 may have come from timeout middleware. If the handler went on to a result, it did.
    if (ending.value !== undefined) return keepIf(ending.status, 'value');
    return isEarly && !needsSuccess ? { keep: 'done' } : decision;
  }

  switch (ending?.kind) {
    case 'returned': {
      const failedLater = response && response.status >= 400 && response.status !== ending.status;
      // A redirect gets its status after the handler has returned.
      const { status } = response && !failedLater && ending.status < 400 ? response : ending;
      if (response?.isWhole && !failedLater) return keepIf(status, 'response');
      return keepIf(status, style === 'manualResponse' ? 'done' : 'value');
    }
    case 'threwHttpError':
      return keepIf(
        ending.status,
        response?.isWhole && cacheable(response.status) ? 'response' : 'error',
      );
    case 'threw':
      // A filter may map the app's own error to a status. One that answers 200 to all does not count.
      if (!response || response.status < 400) return { keep: 'nothing', status: 500 };
      return keepIf(response.status, response.isWhole ? 'response' : 'done');
    case 'threwAtHangUp':
      return { keep: needsSuccess ? 'nothing' : 'done' };
    default:
      return { keep: 'nothing' };
  }
}

/** What timeout middleware and timeout interceptors answer. */
export function isTimeoutStatus(status: number): boolean {
  return status === 408 || status === 503 || status === 504;
}
