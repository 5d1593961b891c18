import { isUtf8 } from 'node:buffer';
import type { Call } from '../core/engine/call.js';
import { refuse } from '../core/errors.js';
import { consumerCall } from '../core/identity/consumer-call.js';
import { acceptKey, select, type HandlerRules } from '../core/identity/selectors.js';
import { andThen, type MaybeAsync } from '../core/maybe-async.js';
import { transportOf } from './transports/index.js';

export interface Message {
  readonly payload: unknown;
  /** What selectors, hooks and `transactions.current` are given beside it. */
  readonly context: unknown;
  readonly transportContext: unknown;
}

/** Reduces a message to a call, or to nothing if it has no key. */
export function callOfMessage(rules: HandlerRules, message: Message): MaybeAsync<Call | undefined> {
  if (!rules.settings.enabled) return undefined;
  const { payload, context } = message;
  const inputs = [payload, context];
  const picked =
    rules.settings.key === undefined ? defaultKey(rules, message) : select(rules, 'key', inputs);
  return andThen(picked, (given) => {
    const key = acceptKey(rules, given);
    return key === undefined
      ? undefined
      : consumerCall(rules, key, { inputs, whole: payload, context });
  });
}

/** The payload's `idempotencyKey`, or else the transport's header. */
function defaultKey({ header }: HandlerRules, { payload, transportContext }: Message): unknown {
  return (
    (payload as { idempotencyKey?: unknown } | undefined)?.idempotencyKey ??
    (header && headerValue(transportOf(transportContext).headers(transportContext), header))
  );
}

function headerValue(headers: Iterable<[string, unknown]>, header: string): unknown {
  const values = [...headers]
    .filter(([name]) => name.toLowerCase() === header)
    .flatMap(([, value]) => value)
    .map((value) => (Buffer.isBuffer(value) ? textOf(value) : value));
  if (new Set(values).size > 1) throw refuse.keyInvalid('was sent twice with different values');
  return values[0];
}

/** Binary ids, decoded as text, would all become the same run of replacement characters. */
function textOf(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}
