import { HttpException } from '@nestjs/common';
import { isCacheableByDefault } from '../core/options/settings.js';
import { isRefusal } from '../core/errors.js';
import type { Handler } from '../core/identity/selectors.js';
import { IdempotencyHttpException } from './response/problem.js';

/** How a handler's own code ended. `status` is the one that it had set by then. */
export type Ending =
  | { readonly kind: 'returned'; readonly status: number }
  | { readonly kind: 'threw'; readonly error: unknown }
  /** A pipe refused the request. */
  | { readonly kind: 'not-entered' };

/** What is known once a route's run is over. */
export interface Facts {
  /** Undefined if the handler has answered and is still running. */
  readonly ending?: Ending;
  /** The response, unless there was none or something else sent it while the handler ran. */
  readonly response?: {
    readonly status: number;
    readonly isWhole: boolean;
    readonly byHandler: boolean;
    /** The handler ran on after it was sent. */
    readonly isEarly: boolean;
  };
  readonly hasValue: boolean;
  readonly ownsResponse: boolean;
  readonly hungUp: boolean;
}

export type Verdict =
  /** `exception` keeps a thrown HttpException that no filter got to write. */
  | { readonly keep: 'response' | 'value' | 'exception' | 'done' }
  | { readonly keep: 'nothing'; readonly status?: number };

/** What a stream pipeline throws at a handler whose client has gone. */
const HANG_UP_CODES = new Set<unknown>([
  'ERR_STREAM_PREMATURE_CLOSE',
  'ERR_STREAM_UNABLE_TO_PIPE',
  'ERR_STREAM_DESTROYED',
]);

export function isCacheable({ settings, runtime, name }: Handler, status: number): boolean {
  try {
    return settings.cacheable(status);
  } catch (error) {
    runtime.log.error(
      'cacheable',
      `cacheable threw on ${name}, so the default decided: ${String(error)}`,
    );
    return isCacheableByDefault(status);
  }
}

/** Decides what a key remembers. The handler's status decides, and its success is never undone. */
export function judge(facts: Facts, cacheable: (status: number) => boolean): Verdict {
  const { ending, response, ownsResponse } = facts;
  const keepIf = (status: number, keep: Verdict['keep']): Verdict =>
    cacheable(status) ? { keep } : { keep: 'nothing', status };

  if (response?.byHandler) {
    const verdict = keepIf(
      response.status,
      response.isWhole && !response.isEarly ? 'response' : 'done',
    );
    if (verdict.keep !== 'nothing' || ownsResponse || ending?.kind !== 'returned') return verdict;
    // With passthrough, a 503 may be the handler's own or timeout middleware's. A value says which.
    if (facts.hasValue) return keepIf(ending.status, 'value');
    return response.isEarly ? { keep: 'done' } : verdict;
  }
  if (ending?.kind === 'threw') return judgeFailure(ending.error, facts, keepIf);
  if (ending?.kind !== 'returned') return { keep: 'nothing' };

  const failedLater = response && response.status >= 400 && response.status !== ending.status;
  // A redirect gets its status after the handler has returned.
  const status = response && !failedLater && ending.status < 400 ? response.status : ending.status;
  if (response?.isWhole && !failedLater) return keepIf(status, 'response');
  return keepIf(status, ownsResponse ? 'done' : 'value');
}

function judgeFailure(
  error: unknown,
  { response, hungUp }: Facts,
  keepIf: (status: number, keep: Verdict['keep']) => Verdict,
): Verdict {
  if (isRefusal(error) || error instanceof IdempotencyHttpException) return { keep: 'nothing' };
  if (hungUp && HANG_UP_CODES.has((error as { code?: unknown } | undefined)?.code)) {
    return { keep: 'done' };
  }

  if (error instanceof HttpException) {
    const isWritten = response?.isWhole && keepIf(response.status, 'response').keep === 'response';
    return keepIf(error.getStatus(), isWritten ? 'response' : 'exception');
  }
  // A filter may map the app's own error to a status. One that answers 200 to all does not count.
  if (!response || response.status < 400) return { keep: 'nothing', status: 500 };
  return keepIf(response.status, response.isWhole ? 'response' : 'done');
}
