import * as nest from '@nestjs/common';
import { retryAfterSeconds, type Refusal } from '../errors.js';
import { REFUSAL_STATUS } from '../http/response/problem.js';

/** Nest 11 and later log no error of this kind. It is not an HttpException, whose code Apollo's driver replaces. */
const Expected = (nest as Partial<typeof nest>).IntrinsicException ?? Error;

/** graphql-js sends a thrown error's `extensions` to the client. */
export function toGraphqlError(refusal: Refusal): Error {
  const { code, message, retryable } = refusal;
  const extensions = {
    code,
    status: REFUSAL_STATUS[code],
    retryable,
    retryAfter: retryAfterSeconds(refusal),
  };
  return Object.assign(new Expected(message, { cause: refusal }), { code, extensions });
}
