import type { Attempt } from '../../core/engine/attempt.js';
import { misuse } from '../../core/errors.js';
import { rawOf, type HttpRequest } from './request.js';

const PROTECTION = Symbol('idempotency protection');

/** What the rest of the app may learn of a protected request. */
export interface Protection {
  attempt?: Attempt;
  isReplay: boolean;
}

type Carrier = { [PROTECTION]?: Protection };

/** It is kept on Node's own request, which middleware, Fastify and Nest can all reach. */
export function protectionOf(request: object): Protection | undefined {
  return (rawOf(request as HttpRequest) as Carrier)[PROTECTION];
}

export function setProtection(request: HttpRequest, protection: Protection): void {
  (rawOf(request) as Carrier)[PROTECTION] = protection;
}

export function claimedTwice(name: string): Error {
  return misuse(
    `A request to ${name} has been claimed by earlier idempotency middleware, so its own options would be ` +
      'ignored. Protect each route in one place.',
  );
}
