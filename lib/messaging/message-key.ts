import { isUtf8 } from 'node:buffer';
import type { Call } from '../core/engine/call.js';
import { refuse } from '../core/errors.js';
import { consumerCall, type Consumed } from '../core/identity/consumer-call.js';
import { acceptKey, select, type HandlerRules } from '../core/identity/selectors.js';
import { andThen, type MaybeAsync } from '../core/maybe-async.js';
import type { Message } from './message.js';

/** What a decoder puts in the place of bytes that are not UTF-8. */
export const LOST_BYTES = '\uFFFD';

type KeySource = Omit<Message, 'redelivery'>;

/** Reduces a message to a call, or to nothing if it has no key. */
export function callOfMessage(
  rules: HandlerRules,
  message: KeySource,
  consumed: Consumed,
): MaybeAsync<Call | undefined> {
  if (!rules.settings.enabled) return undefined;
  const read = (value: unknown): unknown => (message.readKey ? message.readKey(value) : value);
  const picked =
    rules.settings.key === undefined
      ? defaultKey(rules, message, read)
      : andThen(select(rules, 'key', consumed.inputs), read);
  return andThen(picked, (given) => {
    const key = acceptKey(rules, given);
    if (key === undefined) return undefined;
    if (typeof given === 'string' && given.includes(LOST_BYTES)) {
      rules.warnOrRefuse(
        `A key of ${rules.name} holds bytes that were lost when they were read as text, so different ids may share it. ` +
          'Send the id as text, such as hex.',
      );
    }
    return consumerCall(rules, key, consumed);
  });
}

/** The payload's `idempotencyKey`, or else the transport's header, or else what the transport has. */
function defaultKey(
  { header, settings }: HandlerRules,
  message: KeySource,
  read: (value: unknown) => unknown,
): unknown {
  return (
    read((message.payload as { idempotencyKey?: unknown } | undefined)?.idempotencyKey) ??
    (header && headerValue(message.headers?.() ?? [], header)) ??
    read(message.spareKey?.(settings.required))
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
export function textOf(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}
