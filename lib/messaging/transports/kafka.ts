import { isUtf8 } from 'node:buffer';
import type { Refusal } from '../../errors.js';
import { LOST_BYTES, textOf } from '../message-key.js';
import { whileWaiting, type Custody, type Terms } from '../message.js';
import { replyOf, rpcException, type Transport } from './transport.js';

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
interface WatchedEvent {
  readonly handlers: number;
  /** They go on after an interceptor's timeout, which ends the event's handling. */
  readonly waits: Promise<void>[];
  isWantedAgain?: boolean;
  /** Its error is our rejection, or the timeout of a wait that has ended since. */
  isErrorMoot?: boolean;
}

/** A partition that was paused may not be fetched again for seconds, so a short wait is sat out in place. */
const SET_ASIDE_AFTER = 500;
/** A try that is only slow gets half of the shortest session that a broker allows. */
const SLOW_TRY = 3000;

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
      repliesWithRefusal: (outcome) => isAwaited && outcome !== 'again later',
      // kafkajs leaves its group after five errors.
      redelivery: 'counted',
      // It has the record key of what it deletes.
      variant: raw.value === null ? 'tombstone' : undefined,
      place: `topic ${record.topic}, partition ${record.partition}, offset ${record.offset}`,
      headers: () =>
        Object.entries(record.headers ?? {}).map(([name, text]) => {
          const bytes = raw.headers?.[name];
          return [name, [bytes].flat().some(isBinary) ? bytes : text];
        }),
      readKey: (key) => undecode(key, record, raw),
      takeCustody: (terms) => {
        const limit = performance.now() + SLOW_TRY;
        return whileWaiting(custodyOf(context, terms), SET_ASIDE_AFTER, () =>
          terms.hasWaited() || performance.now() > limit ? setAside(raw) : SET_ASIDE_AFTER,
        );
      },
      toTransportError,
      mayThrow: (outcome) => isAwaited || outcome !== 'never' || dismissError(context),
    };
  },
};

/** Nest reads a record's key and headers as UTF-8, after which different binary ids look alike. */
export function rememberRawRecord(decoded: KafkaRecord, raw: KafkaRecord): void {
  undecoded.set(decoded, raw);
}

/** kafkajs commits an event unless its handling throws. No filter or timeout may change that for one that waits. */
export async function handleKafkaEvent(
  context: object,
  handlers: number,
  handle: () => Promise<unknown>,
): Promise<void> {
  const event: WatchedEvent = { handlers, waits: [] };
  watchedEvents.set(context, event);
  const [handled] = await Promise.allSettled([handle()]);
  await Promise.all(event.waits);
  if (handled.status === 'rejected') {
    const error: unknown = handled.reason;
    // A filter that could not forward a rejected event may ask for it again.
    if (!event.isErrorMoot || error instanceof (await retriableException())) throw error;
  }
  if (!event.isWantedAgain) return;
  throw new (await retriableException())('The event has not been handled, and must come again.');
}

/** The app's filters decide after a handler's failure, unless a timeout has answered them before it started. */
function custodyOf(context: KafkaContext, { caller }: Terms): Custody {
  const event = watchedEvents.get(context);
  let endWait: (() => void) | undefined;
  event?.waits.push(new Promise((resolve) => (endWait = resolve)));
  let hasStartedInTime = false;
  return {
    start(): void {
      hasStartedInTime = !caller.hasStoppedWaiting;
      if (hasStartedInTime) endWait?.();
    },
    finish(outcome): void {
      const isLate = caller.hasStoppedWaiting && !hasStartedInTime;
      const hasFailed = outcome === 'failed' || outcome === 'not committed';
      if (event) event.isWantedAgain ||= outcome === 'again later' || (isLate && hasFailed);
      if (isLate) dismissError(context);
      endWait?.();
    },
  };
}

/** Among several handlers, this error could not be told from another's, which must not be dropped. */
function dismissError(context: object): boolean {
  const event = watchedEvents.get(context);
  if (event?.handlers !== 1) return false;
  event.isErrorMoot = true;
  return true;
}

async function retriableException(): Promise<new (error: string | object) => Error> {
  return (await import('@nestjs/microservices')).KafkaRetriableException;
}

async function toTransportError(refusal: Refusal): Promise<Error> {
  const reply = replyOf(refusal);
  if (!refusal.retryable) return rpcException(reply);
  return Object.assign(new (await retriableException())(reply), reply);
}

/** For a key that a selector has taken from the record's key or from a header. Nest parses what looks like JSON. */
function undecode(key: unknown, record: KafkaRecord, raw: KafkaRecord): unknown {
  if (Object(key) === key && key === record.key) return raw.key ?? key;
  if (Array.isArray(key)) return key.map((part) => undecode(part, record, raw));
  if (typeof key !== 'string' || !key.includes(LOST_BYTES)) return key;
  const sources = [raw.key, ...Object.values(raw.headers ?? {})]
    .filter(isBinary)
    .filter((bytes) => bytes.toString() === key);
  return sources.length > 0 ? [...new Set(sources.map(textOf))].join('.') : key;
}

function isBinary(value: unknown): value is Buffer {
  return Buffer.isBuffer(value) && !isUtf8(value);
}

// Checked against kafkajs 2.2. It fetches nothing more from a broker, and sends no heartbeat, until each
// record that it has is handled. So a record that must wait is set aside, and only its partition waits with it.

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

interface SetAside {
  readonly topic: string;
  readonly partition: number;
  readonly offset: string;
  state: 'waiting' | 'handled' | 'failed';
  /** The app has paused the partition too, and will resume it itself. */
  isPausedByApp?: boolean;
}

const triggers = new WeakMap<object, (isSetAside: true) => void>();

/** Lets kafkajs go on with other partitions, while the handling of this record goes on too. */
export function setAside(record: object): void {
  triggers.get(record)?.(true);
}

/** Once a record that was set aside has ended, kafkajs fetches it again, and commits it if it was handled. */
export function allowSettingAside(handle: EachMessage, consumer: () => KafkaConsumer): EachMessage {
  const byPartition = new Map<string, SetAside>();
  const watched = new WeakMap<KafkaConsumer, KafkaConsumer>();
  const ownControls = (): KafkaConsumer => {
    const current = consumer();
    if (!watched.has(current)) watched.set(current, watchPauses(current, byPartition));
    return watched.get(current) as KafkaConsumer;
  };
  return async (fetched) => {
    const { topic, partition, message } = fetched;
    const place = `${topic} ${partition}`;
    const earlier = byPartition.get(place);
    // The app has resumed the partition, or the consumer has restarted.
    if (earlier?.state === 'waiting') return pauseAt(earlier.offset, fetched, ownControls());
    byPartition.delete(place);
    if (earlier?.state === 'handled' && earlier.offset === message.offset) return;

    const isSetAside = new Promise<true>((resolve) => triggers.set(message, resolve));
    const handling = handle(fetched);
    if (!(await Promise.race([handling.then(() => false), isSetAside]))) return;

    const record: SetAside = { topic, partition, offset: message.offset, state: 'waiting' };
    record.isPausedByApp = includes(ownControls().paused(), record);
    byPartition.set(place, record);
    void handling
      .then(
        () => (record.state = 'handled'),
        () => (record.state = 'failed'),
      )
      .then(
        () => record.isPausedByApp || ownControls().resume([{ topic, partitions: [partition] }]),
      )
      // The consumer has stopped, so the record goes to the partition's next owner.
      .catch(() => undefined);
    pauseAt(record.offset, fetched, ownControls());
  };
}

/** Notes the app's own pauses. Gives the methods to use for ours. */
function watchPauses(consumer: KafkaConsumer, records: Map<string, SetAside>): KafkaConsumer {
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

function includes(given: Partitions[], record: SetAside): boolean {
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
