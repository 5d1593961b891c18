/** Why a call was turned away. */
export type RefusalCode =
  | 'IDEMPOTENCY_KEY_IN_USE'
  | 'IDEMPOTENCY_WAIT_EXHAUSTED'
  | 'IDEMPOTENCY_KEY_REUSED'
  | 'IDEMPOTENCY_KEY_REQUIRED'
  | 'IDEMPOTENCY_KEY_INVALID'
  | 'IDEMPOTENCY_REQUEST_TOO_LARGE'
  | 'IDEMPOTENCY_RESULT_UNAVAILABLE'
  | 'IDEMPOTENCY_OUTCOME_UNKNOWN'
  | 'IDEMPOTENCY_UNDONE'
  | 'IDEMPOTENCY_STORE_UNAVAILABLE'
  | 'IDEMPOTENCY_RECORD_UNREADABLE';

/** What is wrong with an option. */
export type ConfigErrorCode =
  | 'EMPTY_KEY_HEADER'
  | 'INVALID_TTL'
  | 'MISSING_KEY_HEADER_PATTERN'
  | 'MISSING_REDIS_CLIENT'
  | 'EMPTY_KEY_PREFIX'
  | 'INVALID_OPTION'
  | 'VALIDATOR_FAILED';

/** A refusal, a wrong option, or a mistake in the app's own code (`IDEMPOTENCY_MISUSE`). */
export type IdempotencyErrorCode = RefusalCode | ConfigErrorCode | 'IDEMPOTENCY_MISUSE';

/**
 * The error that this library throws. Its `code` says why.
 *
 * @example
 * ```ts
 * try {
 *   await idempotency.execute(order.id, () => fulfil(order), { process: 'fulfil' });
 * } catch (error) {
 *   if (error instanceof IdempotencyError && error.retryable) retryIn(error.retryAfter);
 *   else throw error;
 * }
 * ```
 */
export class IdempotencyError extends Error {
  override readonly name: string = 'IdempotencyError';
  readonly code: IdempotencyErrorCode;
  /** Whether the same call may succeed later. */
  readonly retryable: boolean;
  /** Milliseconds to wait before the retry. */
  readonly retryAfter?: number;

  constructor(
    code: IdempotencyErrorCode,
    message: string,
    options: { retryAfter?: number; cause?: unknown } = {},
  ) {
    super(message, options);
    this.code = code;
    this.retryable = options.retryAfter !== undefined;
    this.retryAfter = options.retryAfter;
  }
}

/** An error that turns a call away, as opposed to a wrong option or a misuse. */
export type Refusal = IdempotencyError & { readonly code: RefusalCode };

export function isRefusal(error: unknown): error is Refusal {
  return (
    error instanceof IdempotencyError &&
    error.code.startsWith('IDEMPOTENCY_') &&
    error.code !== 'IDEMPOTENCY_MISUSE'
  );
}

const RETRYABLE_CODE = /IDEMPOTENCY_(?:KEY_IN_USE|WAIT_EXHAUSTED|STORE_UNAVAILABLE)/;

/** Whether this is a retryable refusal, or the body of one that another service has sent. */
export function saysTryAgain(value: unknown): boolean {
  if (typeof value !== 'object' || value === null) return false;
  // Read from the descriptor, since the app's getter could throw or load data.
  const code: unknown = Object.getOwnPropertyDescriptor(value, 'code')?.value;
  return typeof code === 'string' && RETRYABLE_CODE.test(code);
}

/** Whether this text quotes a retryable refusal, as when the app wraps one in an error of its own. */
export function mentionsTryAgain(text: string): boolean {
  const refusals = [refuse.inUse, refuse.claimLost, refuse.waitExhausted];
  return RETRYABLE_CODE.test(text) || refusals.some((make) => text.includes(make(0).message));
}

/** An error that is not ours came from the app's own code, such as a selector, so it counts as misuse. */
export function codeOf(error: unknown): IdempotencyErrorCode {
  return error instanceof IdempotencyError ? error.code : 'IDEMPOTENCY_MISUSE';
}

/** An error for a mistake in the app's own code. Its message should name the fix. */
export function misuse(message: string): IdempotencyError {
  return new IdempotencyError('IDEMPOTENCY_MISUSE', message);
}

function refusal(
  code: RefusalCode,
  message: string,
  retryAfter?: number,
  cause?: unknown,
): Refusal {
  const options = cause === undefined ? { retryAfter } : { retryAfter, cause };
  return new IdempotencyError(code, message, options) as Refusal;
}

/** These messages reach clients, so none quotes a key, a body or a store's own error. */
export const refuse = {
  inUse: (retryAfter: number): Refusal =>
    refusal('IDEMPOTENCY_KEY_IN_USE', 'A call with this key is still running.', retryAfter),
  claimLost: (retryAfter: number): Refusal =>
    refusal(
      'IDEMPOTENCY_KEY_IN_USE',
      'This attempt lost its claim on the key. Retry to learn the outcome.',
      retryAfter,
    ),
  waitExhausted: (retryAfter: number): Refusal =>
    refusal(
      'IDEMPOTENCY_WAIT_EXHAUSTED',
      'A call with this key was still running when the wait for it ended.',
      retryAfter,
    ),
  /** `difference` is what the first call had, such as "another tenant". */
  reused: (difference?: string): Refusal =>
    refusal(
      'IDEMPOTENCY_KEY_REUSED',
      `This key was used ${difference ? `with ${difference}` : 'for a different request, or by another caller'}. ` +
        'If this is a retry, send it exactly as before: it may have taken effect, and a new key would repeat it.',
    ),
  keyRequired: (where: string): Refusal =>
    refusal('IDEMPOTENCY_KEY_REQUIRED', `An idempotency key is required${where}.`),
  keyInvalid: (fault: string): Refusal =>
    refusal('IDEMPOTENCY_KEY_INVALID', `The idempotency key ${fault}.`),
  tooLarge: (fault: string): Refusal =>
    refusal('IDEMPOTENCY_REQUEST_TOO_LARGE', `The request ${fault}.`),
  resultUnavailable: (): Refusal =>
    refusal(
      'IDEMPOTENCY_RESULT_UNAVAILABLE',
      'The call with this key was carried out, but its result was not kept.',
    ),
  outcomeUnknown: (): Refusal =>
    refusal(
      'IDEMPOTENCY_OUTCOME_UNKNOWN',
      'An earlier call with this key was interrupted, and may or may not have taken effect. ' +
        'Find out which before you send it with a new key.',
    ),
  undone: (): Refusal =>
    refusal(
      'IDEMPOTENCY_UNDONE',
      'An earlier call with this key was never finished, and is being undone. To try again, use a new key.',
    ),
  storeUnavailable: (retryAfter: number, cause: unknown): Refusal =>
    refusal(
      'IDEMPOTENCY_STORE_UNAVAILABLE',
      'The idempotency store is unavailable, so this try did nothing. Retry it unchanged, with the same key.',
      retryAfter,
      cause,
    ),
  unreadable: (reason: string): Refusal =>
    refusal(
      'IDEMPOTENCY_RECORD_UNREADABLE',
      `The record under this key cannot be read: ${reason}.`,
    ),
};

export function retryAfterSeconds({ retryAfter }: Refusal): number | undefined {
  return retryAfter === undefined ? undefined : Math.ceil(retryAfter / 1000);
}
