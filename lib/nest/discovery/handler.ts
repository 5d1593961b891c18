import type { HandlerRules } from '../../identity/selectors.js';
import type { ConfigSnapshot } from '../../options/snapshot.js';
import type { Route } from '../../http/route.js';
import type { Consumer } from '../../messaging/consumers/consumer.js';
import type { Member } from './declarations.js';

/** A protected method of one app: its options, and what its other decorators say of it. */
export interface Handler extends HandlerRules {
  readonly member: Member;
  readonly snapshot: ConfigSnapshot;
  /** It is transactional, or may find itself inside a transaction of the app's. */
  readonly usesTransactions: boolean;
  /** On an HTTP handler. */
  readonly route?: Route;
  /** Its controller or its Fastify constraints have a `host`. */
  readonly isHostBound: boolean;
  /** A message handler that listens to several patterns, or to a wildcard. */
  readonly hasManyPatterns: boolean;
  /** A message handler whose result goes nowhere. */
  readonly isEvent: boolean;
  /** On a provider's method that a queue library calls. */
  readonly consumer?: Consumer;
}

/** Whether its keys are stored under a default process. A header's key has no process. */
export function hasDefaultProcess({ origin, settings }: HandlerRules): boolean {
  return settings.process === undefined && (origin.source !== 'http' || settings.key !== undefined);
}
