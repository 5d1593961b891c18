import { isUtf8 } from 'node:buffer';
import type { Refusal } from '../../core/errors.js';
import { LOST_BYTES, textOf } from '../message-key.js';
import type { Custody, Redelivery } from '../message.js';
import { heartbeatsOf, type KafkaSession } from './kafka-heartbeats.js';
import { replyOf, rpcException, type Transport } from './transport.js';

export interface KafkaRecord {
  readonly key?: unknown;
  readonly headers?: Record<string, unknown>;
  readonly topic?: string;
  readonly partition?: number;
  readonly offset?: string;
}

interface KafkaContext extends KafkaSession {
  getMessage?(): KafkaRecord | undefined;
}

/** An event that the server is handling, with what its protected handlers have decided. */
interface WatchedEvent {
  readonly handlers: number;
  /** Those that have not started, or that want the event again. */
  readonly unfinished: Set<Custody>;
  isRejected?: boolean;
}

/** The partition waits either way, and kafkajs leaves its group after five errors. */
const IN_ORDER: Redelivery = { holdsThrough: ['outage', 'refusal'], dropsRejected: true };

const undecoded = new WeakMap<KafkaRecord, KafkaRecord>();
const watchedEvents = new WeakMap<object, WatchedEvent>();

export const kafka: Transport<KafkaContext> = {
  recognizes: (context) => context.getMessage?.()?.headers !== undefined,
  describe({ payload, context, isAwaited }) {
    const record = context.getMessage?.() ?? {};
    const raw = undecoded.get(record) ?? {};
    return {
      payload,
      isAwaited,
      // Nest sends no reply for a KafkaRetriableException, and the request comes again.
      hearsRefusal: (outcome) => isAwaited && outcome !== 'again later',
      redelivery: IN_ORDER,
      place: `topic ${record.topic}, partition ${record.partition}, offset ${record.offset}`,
      headers: () =>
        Object.entries(record.headers ?? {}).map(([name, text]) => {
          const bytes = raw.headers?.[name];
          return [name, [bytes].flat().some(isBinary) ? bytes : text];
        }),
      readKey: (key) => withLostBytes(key, raw),
      takeCustody: () => custodyOf(context),
      spellRefusal,
      mayThrow: (outcome) => isAwaited || outcome !== 'never' || mayReject(context),
    };
  },
};

/** Nest reads a record's key and headers as UTF-8, after which different binary ids look alike. */
export function keepUndecoded(decoded: KafkaRecord, raw: KafkaRecord): void {
  undecoded.set(decoded, raw);
}

/** kafkajs commits an event unless its handling throws. No filter or timeout may change that for a refusal. */
export async function watchEvent(
  context: object,
  handlers: number,
  handle: () => unknown,
): Promise<void> {
  const event: WatchedEvent = { handlers, unfinished: new Set() };
  watchedEvents.set(context, event);
  try {
    await handle();
  } catch (error) {
    // A filter that could not forward a rejected event may ask for it again.
    if (!event.isRejected || error instanceof (await retriableException())) throw error;
  }
  if (event.unfinished.size === 0) return;
  throw new (await retriableException())('The event has not been handled, and must come again.');
}

function custodyOf(context: KafkaContext): Custody {
  const heartbeats = heartbeatsOf(context);
  const unfinished = watchedEvents.get(context)?.unfinished;
  const endWait = (): void => {
    heartbeats.stop();
    unfinished?.delete(custody);
  };
  const custody: Custody = {
    isRecalled: () => heartbeats.isWanted(),
    start: endWait,
    finish(outcome): void {
      endWait();
      if (outcome === 'again later') unfinished?.add(custody);
    },
  };
  unfinished?.add(custody);
  return custody;
}

/** Among several handlers, this error could not be told from another's, which must not be dropped. */
function mayReject(context: object): boolean {
  const event = watchedEvents.get(context);
  if (event?.handlers !== 1) return false;
  event.isRejected = true;
  return true;
}

async function retriableException(): Promise<new (error: string | object) => Error> {
  return (await import('@nestjs/microservices')).KafkaRetriableException;
}

async function spellRefusal(refusal: Refusal): Promise<Error> {
  const reply = replyOf(refusal);
  if (!refusal.retryable) return rpcException(reply);
  return Object.assign(new (await retriableException())(reply), reply);
}

/** For a key that a selector has taken from the record's key or from a header. */
function withLostBytes(key: unknown, raw: KafkaRecord): unknown {
  if (typeof key !== 'string' || !key.includes(LOST_BYTES)) return key;
  const sources = [raw.key, ...Object.values(raw.headers ?? {})]
    .filter(isBinary)
    .filter((bytes) => bytes.toString() === key);
  return sources.length > 0 ? [...new Set(sources.map(textOf))].join('.') : key;
}

function isBinary(value: unknown): value is Buffer {
  return Buffer.isBuffer(value) && !isUtf8(value);
}
