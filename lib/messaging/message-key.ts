// Finds the key of a message, and decides what happens to one that has no usable key.
import { isUtf8 } from 'node:buffer';
import { isFailedLookup, isThenable } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import { IdempotencyError, isRefusal, refuse } from '../errors.js';
import type { HeaderList } from '../identity/context.js';
import type { Key } from '../identity/keys.js';
import { acceptKey, select, type HandlerRules } from '../identity/selectors.js';
import { defaultUndoAfter } from '../options/option-table.js';
import { buildConsumerCall, type ConsumerInput } from './message-call.js';
import type { Message } from './message.js';

/** What a decoder puts in the place of bytes that are not UTF-8. */
export const LOST_BYTES = '\uFFFD';

const RAN_UNPROTECTED =
  'ran a message that it could not deduplicate, so a duplicate would run too.';

type KeyPlace = 'selector' | 'sender' | 'broker';

export type KeySource = Omit<Message, 'redelivery'>;

/**
 * Reduces a message to a call, or to nothing if it is to run unprotected. Its key is what the `key` option
 * selects. Without that option, it is the key that the sender gave, or else the broker's id.
 *
 * A refusal would lose an event. So unless `required` is set, an event passes over a key that it cannot
 * use, and runs unprotected if no other is left.
 */
export async function buildMessageCall(
  declared: HandlerRules,
  message: KeySource,
  input: ConsumerInput,
): Promise<Call | undefined> {
  if (!declared.settings.enabled) return undefined;
  const isEvent = input.kind === 'event';
  const rules = isEvent ? withEventDefaults(declared) : declared;
  const { key: selector, required } = rules.settings;
  const headers = (): HeaderList => message.headers?.() ?? [];
  const places: KeyPlace[] = selector === undefined ? ['sender', 'broker'] : ['selector'];
  let fault: IdempotencyError | undefined;

  for (const place of places) {
    const isBrokersId = place === 'broker';
    let key: Key | undefined;
    try {
      let found: unknown;
      if (place === 'selector') {
        const selected = select(rules, 'key', input.inputs, input.pathStart);
        found = decodeKey(rules, message, isThenable(selected) ? await selected : selected);
      } else if (place === 'sender') {
        found = findSendersKey(rules, message);
        if (found === undefined || found === null) continue;
      } else {
        found = message.messageId?.(required);
      }
      key = acceptMessageKey(rules, found, isEvent);
      if (!key) continue;
      if (fault) reportFallback(rules, fault);
      return await buildConsumerCall(rules, { ...input, key, isBrokersId, headers });
    } catch (error) {
      // If the sender or the app gave a good key, they count on it, and a fault of another option is not passed over.
      const hasChosenKey = key !== undefined && !isBrokersId;
      if (!isEvent || required || hasChosenKey || !isLastingFault(error)) throw error;
      fault = error;
      // A key that cannot be hashed is part of the payload, which would have to be hashed with the broker's id.
      if (!isRefusal(error)) break;
    }
  }
  if (isEvent) reportNoKey(rules, fault);
  return undefined;
}

/** A handler of requests may be sent an event, which then gets the defaults of events. */
function withEventDefaults(rules: HandlerRules): HandlerRules {
  const { required = false, onAbandoned = 'retry' } = rules.given;
  const { ttl, undoAfter: own } = rules.settings;
  const undoAfter = rules.given.undoAfter ? own : defaultUndoAfter(ttl, true);
  return { ...rules, settings: { ...rules.settings, required, onAbandoned, undoAfter } };
}

/** Not a failed lookup, which may succeed on a redelivery, nor an error that the app threw to reject the message. */
function isLastingFault(error: unknown): error is IdempotencyError {
  return error instanceof IdempotencyError && !isFailedLookup(error);
}

function findSendersKey(rules: HandlerRules, message: KeySource): unknown {
  const payload = message.payload as { idempotencyKey?: unknown } | undefined;
  return (
    decodeKey(rules, message, payload?.idempotencyKey) ??
    (rules.header && readHeader(message.headers?.() ?? [], rules.header)) ??
    decodeKey(rules, message, message.fallbackKey)
  );
}

function readHeader(headers: HeaderList, header: string): unknown {
  const values = [...headers]
    .filter(([name]) => name.toLowerCase() === header)
    .flatMap(([, value]) => value)
    .map(bytesAsText);
  if (new Set(values).size > 1) throw refuse.keyInvalid('was sent twice with different values');
  return values[0];
}

/** Undoes the transport's decoding, and turns bytes into text. */
function decodeKey({ settings }: HandlerRules, message: KeySource, value: unknown): unknown {
  const key = message.readKey ? message.readKey(value) : value;
  // `hashKey` takes an object as it is.
  if (key !== undefined && settings.hashKey && typeof value === 'object') return value;
  return Array.isArray(key) ? key.map(bytesAsText) : bytesAsText(key);
}

function acceptMessageKey(rules: HandlerRules, found: unknown, isEvent: boolean): Key | undefined {
  if (typeof found === 'string' && found.includes(LOST_BYTES)) {
    throw refuse.keyInvalid(
      'holds bytes that were lost when they were read as text. Send it as text, such as hex',
    );
  }
  return acceptKey(rules, found, isEvent);
}

function bytesAsText(value: unknown): unknown {
  return Buffer.isBuffer(value) ? toText(value) : value;
}

/** Hex unless the bytes are UTF-8. Binary ids, decoded as text, would all become the same run of `LOST_BYTES`. */
export function toText(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}

function reportFallback({ name, log }: HandlerRules, fault: Error): void {
  const line =
    `${name} could not use a message's key, and used its broker's id instead. ` +
    'A redelivery is skipped, but the event runs again if its sender sends it anew.';
  log.error(line, `${line} ${fault.message}`);
}

function reportNoKey(rules: HandlerRules, fault: Error | undefined): void {
  const { name, given, settings, log } = rules;
  if (fault) return reportUnprotected(rules, fault.message);
  if (given.required === false) return;
  if (settings.key !== undefined) {
    const option = typeof settings.key === 'string' ? `path '${settings.key}'` : 'function';
    return reportUnprotected(
      rules,
      `Its key ${option} returned nothing. Fix that or the sender. If a message may have no key, required: false leaves out this line.`,
    );
  }
  log.warnOnce(
    `${name} ${RAN_UNPROTECTED} It had no key. Set key, or required: false if that is intended.`,
  );
}

export function reportUnprotected({ name, log }: HandlerRules, cause: string): void {
  log.error(`${name} ${RAN_UNPROTECTED}`, `${name} ${RAN_UNPROTECTED} ${cause}`);
}
