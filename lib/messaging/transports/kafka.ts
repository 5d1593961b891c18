// Checked against kafkajs 2.2. Kafka has no nack: kafkajs commits a record unless its handling throws.
//
// So a handler that always throws blocks its partition, as it would without the library. With `autoCommit: false`,
// a skipped event is committed with the next one that the handler commits. A partition that was paused for a held
// record is fetched again within kafkajs's `maxWaitTimeInMs`.
import { isUtf8 } from 'node:buffer';
import type { Refusal } from '../../errors.js';
import { LOST_BYTES, toText } from '../message-key.js';
import type { Acknowledger, DeliveryContext } from '../message.js';
import { combine, PendingHandlers, repeatWhileWaiting } from '../waiting.js';
import { createRpcException, toReply, type Transport } from './transport.js';

export interface KafkaRecord {
  readonly key?: unknown;
  readonly value?: unknown;
  readonly headers?: Record<string, unknown>;
  readonly topic?: string;
  readonly partition?: number;
  readonly offset?: string;
}

interface KafkaContext {
  getMessage?(): KafkaRecord | undefined;
}

/** An event that the server is handling, with what its protected handlers have decided. */
interface KafkaEvent {
  readonly handlerCount: number;
  readonly pending: PendingHandlers;
  mustComeAgain?: boolean;
  /** Its error must not stop the commit: that is our rejection, or the timeout of a wait that has ended since. */
  isErrorDismissed?: boolean;
}

/** A partition that was paused may not be fetched again for seconds, so a shorter wait than this does not pause it. */
const SET_ASIDE_AFTER = 500;
/** A try that is only slow gets half of the shortest session that a broker allows. */
const SLOW_TRY = 3000;

const rawRecords = new WeakMap<KafkaRecord, KafkaRecord>();
/** By Nest's context. */
const events = new WeakMap<object, KafkaEvent>();
/** By raw record, the function that sets it aside. */
const setAsideTriggers = new WeakMap<object, () => void>();

export const kafka: Transport<KafkaContext> = {
  recognizes: (context) => context.getMessage?.()?.headers !== undefined,
  describe({ payload, context, isAwaited }) {
    const record = context.getMessage?.() ?? {};
    const raw = rawRecords.get(record) ?? {};
    return {
      payload,
      isAwaited,
      // Nest sends no reply for a KafkaRetriableException, and the request comes again.
      repliesWithRefusal: (outcome) => isAwaited && outcome !== 'again later',
      // kafkajs leaves its group after five errors.
      redelivery: 'counted',
      // A tombstone has the same record key as the record that it deletes.
      variant: raw.value === null ? 'tombstone' : undefined,
      place: `topic ${record.topic}, partition ${record.partition}, offset ${record.offset}`,
      headers: () =>
        Object.entries(record.headers ?? {}).map(([name, text]) => {
          const bytes = raw.headers?.[name];
          return [name, [bytes].flat().some(isBinary) ? bytes : text];
        }),
      readKey: (key) => recoverRawKey(key, record, raw),
      createAcknowledger: (delivery) =>
        combine(setAsideIfWaiting(raw, delivery), decideCommit(context, delivery)),
      toTransportError,
      // An error that stops the commit of a rejected event would block its partition for good.
      mayThrow: (outcome) => isAwaited || outcome !== 'rejected' || dismissError(context),
    };
  },
};

// Whether an event is committed.

/** Wraps the server's handling of an event, so that no filter or timeout can commit one that has not been handled. */
export async function handleKafkaEvent(
  context: object,
  handlerCount: number,
  handle: () => Promise<unknown>,
): Promise<void> {
  const event: KafkaEvent = { handlerCount, pending: new PendingHandlers() };
  events.set(context, event);
  const [handled] = await Promise.allSettled([handle()]);
  await event.pending.wait();
  if (handled.status === 'rejected') {
    const error: unknown = handled.reason;
    // A filter that could not forward a rejected event may ask for it again.
    if (!event.isErrorDismissed || error instanceof (await loadRetriableException())) throw error;
  }
  if (!event.mustComeAgain) return;
  const RetriableException = await loadRetriableException();
  throw new RetriableException(
    'The event has not been handled, so @Idempotent() asks Kafka to deliver it again. If this goes on, check the idempotency store.',
  );
}

/** The app's filters decide what follows a handler's failure. Those of a late handler have seen only its timeout. */
function decideCommit(context: KafkaContext, { caller }: DeliveryContext): Acknowledger {
  const event = events.get(context);
  if (!event) return {};
  return event.pending.add(caller, (outcome, isLate) => {
    const hasFailed = outcome === 'failed' || outcome === 'not committed';
    if (outcome === 'again later' || (isLate && hasFailed)) event.mustComeAgain = true;
    if (isLate) dismissError(context);
  });
}

/** Returns false if the event has several handlers. Its error may then be another's, which must not be dropped. */
function dismissError(context: object): boolean {
  const event = events.get(context);
  if (event?.handlerCount !== 1) return false;
  event.isErrorDismissed = true;
  return true;
}

async function toTransportError(refusal: Refusal): Promise<Error> {
  const reply = toReply(refusal);
  if (!refusal.retryable) return createRpcException(reply);
  const RetriableException = await loadRetriableException();
  return Object.assign(new RetriableException(reply), reply);
}

async function loadRetriableException(): Promise<new (error: string | object) => Error> {
  return (await import('@nestjs/microservices')).KafkaRetriableException;
}

// Binary keys. Nest reads a record's key and headers as UTF-8, after which different binary ids look alike.

export function rememberRawRecord(decoded: KafkaRecord, raw: KafkaRecord): void {
  rawRecords.set(decoded, raw);
}

/** For a key that a selector has taken from the record's key or from a header. */
function recoverRawKey(key: unknown, record: KafkaRecord, raw: KafkaRecord): unknown {
  // Nest parses a record key that looks like JSON.
  if (Object(key) === key && key === record.key) return raw.key ?? key;
  if (Array.isArray(key)) return key.map((part) => recoverRawKey(part, record, raw));
  if (typeof key !== 'string' || !key.includes(LOST_BYTES)) return key;
  const sources = [raw.key, ...Object.values(raw.headers ?? {})]
    .filter(isBinary)
    .filter((bytes) => bytes.toString() === key);
  return sources.length > 0 ? [...new Set(sources.map(toText))].join('.') : key;
}

function isBinary(value: unknown): value is Buffer {
  return Buffer.isBuffer(value) && !isUtf8(value);
}

// Setting a record aside. kafkajs fetches nothing more from a broker, and sends no heartbeat, until each record that
// it has is handled. So for one that must wait, we pause its partition, seek back to it, and let kafkajs go on. The
// handling goes on too, and then resumes the partition. kafkajs fetches the record again, and commits it if it was handled.

interface Partitions {
  readonly topic: string;
  readonly partitions?: number[];
}

export interface KafkaConsumer {
  pause(partitions: Partitions[]): void;
  resume(partitions: Partitions[]): void;
  paused(): Partitions[];
  seek(place: { topic: string; partition: number; offset: string }): void;
}

/** What kafkajs gives to `eachMessage`. */
export interface Fetched {
  readonly topic: string;
  readonly partition: number;
  readonly message: { offset: string };
}

type EachMessage = (fetched: Fetched) => Promise<unknown>;

interface SetAsideRecord {
  readonly topic: string;
  readonly partition: number;
  readonly offset: string;
  state: 'waiting' | 'handled' | 'failed';
  /** The app has paused the partition too, and will resume it itself. */
  isPausedByApp?: boolean;
}

function setAsideIfWaiting(raw: KafkaRecord, { hasWaited }: DeliveryContext): Acknowledger {
  const limit = performance.now() + SLOW_TRY;
  return repeatWhileWaiting(SET_ASIDE_AFTER, () =>
    hasWaited() || performance.now() > limit ? setAsideTriggers.get(raw)?.() : SET_ASIDE_AFTER,
  );
}

/** Wraps the server's `eachMessage`, so that it returns early for a record that is set aside. */
export function allowSettingAside(handle: EachMessage, consumer: () => KafkaConsumer): EachMessage {
  const byPartition = new Map<string, SetAsideRecord>();
  const unwrapped = new WeakMap<KafkaConsumer, KafkaConsumer>();
  const realConsumer = (): KafkaConsumer => {
    const current = consumer();
    if (!unwrapped.has(current)) unwrapped.set(current, watchAppPauses(current, byPartition));
    return unwrapped.get(current) as KafkaConsumer;
  };
  return async (fetched) => {
    const { topic, partition, message } = fetched;
    const place = `${topic} ${partition}`;
    const earlier = byPartition.get(place);
    // The app has resumed the partition, or the consumer has restarted.
    if (earlier?.state === 'waiting') return pauseAt(earlier.offset, fetched, realConsumer());
    byPartition.delete(place);
    if (earlier?.state === 'handled' && earlier.offset === message.offset) return;

    const isSetAside = new Promise<true>((resolve) => {
      setAsideTriggers.set(message, () => resolve(true));
    });
    const handling = handle(fetched);
    if (!(await Promise.race([handling.then(() => false), isSetAside]))) return;

    const record: SetAsideRecord = { topic, partition, offset: message.offset, state: 'waiting' };
    record.isPausedByApp = includes(realConsumer().paused(), record);
    byPartition.set(place, record);
    void handling
      .then(
        () => (record.state = 'handled'),
        () => (record.state = 'failed'),
      )
      .then(() => {
        if (!record.isPausedByApp) realConsumer().resume([{ topic, partitions: [partition] }]);
      })
      // The consumer has stopped, so the record goes to the partition's next owner.
      .catch(() => undefined);
    pauseAt(record.offset, fetched, realConsumer());
  };
}

/** Notes the app's own calls of `pause` and `resume`. Returns the unwrapped methods, for ours. */
function watchAppPauses(
  consumer: KafkaConsumer,
  records: Map<string, SetAsideRecord>,
): KafkaConsumer {
  const real: KafkaConsumer = {
    pause: consumer.pause.bind(consumer),
    resume: consumer.resume.bind(consumer),
    paused: consumer.paused.bind(consumer),
    seek: consumer.seek.bind(consumer),
  };
  for (const method of ['pause', 'resume'] as const) {
    consumer[method] = (given = []): void => {
      real[method](given);
      for (const record of records.values()) {
        if (includes(given, record)) record.isPausedByApp = method === 'pause';
      }
    };
  }
  return real;
}

function includes(given: Partitions[], record: SetAsideRecord): boolean {
  return given.some(
    ({ topic, partitions }) =>
      topic === record.topic && (partitions?.includes(record.partition) ?? true),
  );
}

function pauseAt(
  offset: string,
  { topic, partition, message }: Fetched,
  consumer: KafkaConsumer,
): void {
  // kafkajs commits what this field says as soon as we return. A seek undoes that only later, so a crash would lose the record.
  message.offset = String(BigInt(offset) - 1n);
  consumer.pause([{ topic, partitions: [partition] }]);
  consumer.seek({ topic, partition, offset });
}
