import { isUtf8 } from 'node:buffer';
import { isFailedLookup } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import { IdempotencyError, isRefusal, refuse } from '../errors.js';
import { consumerCall, type ConsumerInput, type Sent } from './message-call.js';
import { acceptKey, select, type HandlerRules } from '../identity/selectors.js';
import { andThen, isPromise, type MaybeAsync } from '../maybe-async.js';
import type { Message } from './message.js';

/** What a decoder puts in the place of bytes that are not UTF-8. */
export const LOST_BYTES = '\uFFFD';

const RAN = 'ran a message that it could not deduplicate.';

export type KeySource = Omit<Message, 'redelivery'>;

/** Reduces a message to a call, or to nothing if it is to run unprotected. */
export function buildMessageCall(
  rules: HandlerRules,
  message: KeySource,
  consumed: ConsumerInput,
): MaybeAsync<Call | undefined> {
  if (!rules.settings.enabled) return undefined;
  if (consumed.kind === 'event') return callOfEvent(rules, message, consumed);
  return andThen(
    sentWith(rules, message, consumed),
    (sent) => sent && consumerCall(rules, sent, consumed),
  );
}

/** An event with no usable key runs, unless `required` says otherwise. */
async function callOfEvent(
  declared: HandlerRules,
  message: KeySource,
  consumed: ConsumerInput,
): Promise<Call | undefined> {
  const { name, log, given, settings } = declared;
  const { required = false, onAbandoned = 'retry' } = given;
  // A handler of requests may be sent an event.
  const rules = { ...declared, settings: { ...settings, required, onAbandoned } };
  let mayRefuse = required;
  try {
    let sent = sentWith(rules, message, consumed);
    if (isPromise(sent)) sent = await sent;
    // A broker's id is no sign that the sender or the app counts on a key.
    mayRefuse ||= !sent?.isBrokersId;
    if (sent) return await consumerCall(rules, sent, consumed);
    if (given.required === false) return undefined;
    if (settings.key !== undefined) reportUnprotected(rules, 'Its key option yielded nothing.');
    else {
      log.warnOnce(
        `${name} ${RAN} It had no key. Set key, or required: false if that is intended.`,
      );
    }
  } catch (error) {
    if (!(error instanceof IdempotencyError) || isFailedLookup(error) || mayRefuse) throw error;
    reportUnprotected(rules, error.message);
  }
  return undefined;
}

export function reportUnprotected({ name, log }: HandlerRules, cause: string): void {
  log.error(`${name} ${RAN}`, `${name} ${RAN} ${cause}`);
}

function sentWith(
  rules: HandlerRules,
  message: KeySource,
  { kind, inputs, pathStart }: ConsumerInput,
): MaybeAsync<Sent | undefined> {
  const { settings, header } = rules;
  const headers = (): Iterable<[string, unknown]> => message.headers?.() ?? [];
  const read = (value: unknown): unknown => {
    const key = message.readKey ? message.readKey(value) : value;
    // `hashKey` takes an object as it is.
    if (key !== undefined && settings.hashKey && typeof value === 'object') return value;
    return Array.isArray(key) ? key.map(bytesAsText) : bytesAsText(key);
  };
  const accept = (given: unknown, isBrokersId = false): Sent | undefined => {
    if (typeof given === 'string' && given.includes(LOST_BYTES)) {
      throw refuse.keyInvalid(
        'holds bytes that were lost when they were read as text. Send it as text, such as hex',
      );
    }
    const key = acceptKey(rules, given, kind === 'event');
    return key && { key, isBrokersId, headers };
  };
  if (settings.key !== undefined) {
    return andThen(select(rules, 'key', inputs, pathStart), (picked) => accept(read(picked)));
  }
  const byBrokersId = (): Sent | undefined => accept(message.messageId?.(settings.required), true);
  try {
    const own =
      read((message.payload as { idempotencyKey?: unknown } | undefined)?.idempotencyKey) ??
      (header && headerValue(headers(), header)) ??
      read(message.spareKey);
    return (own !== undefined && own !== null && accept(own)) || byBrokersId();
  } catch (error) {
    // The event would run unprotected, and the broker's id at least tells a redelivery.
    const sent = kind === 'event' && !settings.required && isRefusal(error) && byBrokersId();
    if (!sent) throw error;
    const line = `${rules.name} knew a message only by its broker's id.`;
    rules.log.error(line, `${line} ${error.message}`);
    return sent;
  }
}

function headerValue(headers: Iterable<[string, unknown]>, header: string): unknown {
  const values = [...headers]
    .filter(([name]) => name.toLowerCase() === header)
    .flatMap(([, value]) => value)
    .map(bytesAsText);
  if (new Set(values).size > 1) throw refuse.keyInvalid('was sent twice with different values');
  return values[0];
}

function bytesAsText(value: unknown): unknown {
  return Buffer.isBuffer(value) ? textOf(value) : value;
}

/** Binary ids, decoded as text, would all become the same run of replacement characters. */
export function textOf(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}
