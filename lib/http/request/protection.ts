import type { Attempt } from '../../engine/attempt.js';
import { misuse } from '../../errors.js';
import type { HandlerRules } from '../../identity/selectors.js';
import type { IdempotentOptions } from '../../options/options.js';
import type { Route } from '../route.js';
import { rawOf, type HttpRequest } from './request.js';

const PROTECTION = Symbol('idempotency protection');

/** What the rest of the app may learn of a protected request. */
export interface Protection {
  attempt?: Attempt;
  readonly holder?: { resultWasDiscarded(): void };
  isReplay: boolean;
  readonly route: Route;
  /** The options that it was claimed under, if that was by middleware. */
  readonly given?: IdempotentOptions;
}

type Carrier = { [PROTECTION]?: Protection };

/** It is kept on Node's own request, which middleware, Fastify and Nest can all reach. */
export function protectionOf(request: object): Protection | undefined {
  return (rawOf(request as HttpRequest) as Carrier)[PROTECTION];
}

export function setProtection(request: HttpRequest, protection: Protection): void {
  (rawOf(request) as Carrier)[PROTECTION] = protection;
}

/** A request is claimed once. This is the error for a later protection whose options would then be ignored. */
export function conflictWith({ given }: Protection, later: HandlerRules): Error | undefined {
  const [option] =
    Object.entries(later.given).find(
      ([name, value]) => given && Reflect.get(given, name) !== value,
    ) ?? [];
  if (option === undefined) return undefined;
  return misuse(
    `A request to ${later.name} has been claimed by earlier idempotency middleware, so its ${option} option would be ` +
      'ignored. Protect each route in one place.',
  );
}
