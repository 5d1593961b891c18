import type { Attempt } from '../../engine/attempt.js';
import { misuse } from '../../errors.js';
import type { HandlerRules } from '../../identity/selectors.js';
import type { IdempotentOptions } from '../../options/options.js';
import type { Route } from '../route.js';
import { rawOf, type HttpRequest } from './request.js';

const STATE = Symbol('idempotency request state');

/** What the rest of the app may learn of a protected request, whether Nest or middleware protects it. */
export interface RequestState {
  readonly attempt?: Attempt;
  /** Set while the request holds its key. */
  readonly holder?: { resultWasDiscarded(): void };
  readonly isReplay: boolean;
  readonly route: Route;
  /** The options that it was claimed under, if that was by middleware. */
  readonly given?: IdempotentOptions;
}

type Carrier = { [STATE]?: RequestState };

/** It is kept on Node's own request, which middleware, Fastify and Nest can all reach. */
export function getRequestState(request: object): RequestState | undefined {
  return (rawOf(request as HttpRequest) as Carrier)[STATE];
}

export function setRequestState(request: HttpRequest, state: RequestState): void {
  (rawOf(request) as Carrier)[STATE] = state;
}

/** A request is claimed once. This is the error for a later protection whose options would then be ignored. */
export function findOptionConflict(
  { given }: RequestState,
  later: HandlerRules,
): Error | undefined {
  const [option] =
    Object.entries(later.given).find(
      ([name, value]) => given && Reflect.get(given, name) !== value,
    ) ?? [];
  if (option === undefined) return undefined;
  return misuse(
    `A request to ${later.name} is already protected by earlier idempotency middleware, so its ${option} option would be ` +
      'ignored. Protect each route in one place.',
  );
}
