// Checked against @ssut/nestjs-sqs 3.0, and the sqs-consumer 11 that it uses.
//
// With `shouldDeleteMessages: false`, nothing deletes a duplicate, since its handler does not run. Such an app must
// delete messages in a `message_processed` listener. A rejected message is reported again at each receive.
import { codeOf } from '../../errors.js';
import type { Acknowledger } from '../message.js';
import { combine, repeatWhileWaiting } from '../waiting.js';
import {
  isClassWith,
  returnOrThrow,
  type ConsumerAdapter,
  type ConsumerHost,
  type MethodMessage,
} from './consumer.js';

interface SqsMessage {
  readonly MessageId?: string;
  readonly Body?: string;
  readonly MessageAttributes?: Record<string, { StringValue?: string; BinaryValue?: Uint8Array }>;
}

/** What SNS wraps a message in, unless its subscription has raw delivery. */
interface SnsEnvelope {
  readonly Type: 'Notification';
  readonly TopicArn: string;
  readonly MessageId: string;
  readonly Message: string;
  readonly MessageAttributes?: Record<string, { Type: string; Value: string }>;
}

type Contents = Pick<
  MethodMessage,
  'payload' | 'pathStart' | 'content' | 'headers' | 'messageId' | 'former'
>;

const HANDLER = Symbol.for('SQS_CONSUMER_METHOD');

/** `@SqsMessageHandler`. A message is deleted unless its handler throws, or returns an object that does not name it. */
export const sqs: ConsumerAdapter = (key, handler: { name: string; batch?: boolean }) => {
  if (key !== HANDLER) return undefined;
  let queue: SqsQueue | undefined;
  return {
    isEvent: true,
    hasHeaders: true,
    isBatch: handler.batch,
    describe([delivered], host) {
      const message = Object(delivered) as SqsMessage;
      if (message.MessageId === undefined) return undefined;
      queue ??= SqsQueue.find(handler.name, host);
      const {
        alwaysAcknowledge,
        shouldDeleteMessages,
        terminateVisibilityTimeout = false,
      } = queue?.consumer ?? {};
      const resultCounts = !alwaysAcknowledge && shouldDeleteMessages !== false;
      return {
        ...readContents(message),
        redelivery: 'counted',
        keepsRejected: () => queue?.keepsRejected() ?? true,
        place: `id ${message.MessageId}`,
        createAcknowledger: () => ({
          ...queue?.hideWhileWaiting(message),
          wasGivenBack: ([result]) => resultCounts && asksForRedelivery(message, result, host),
        }),
        async answer(result, pause): Promise<unknown> {
          if (result.outcome === 'settled') return delivered;
          // Nothing can make it run, and with no redrive policy it would come back until it expires.
          const isLate = 'error' in result && codeOf(result.error) === 'IDEMPOTENCY_UNDONE';
          if (isLate && queue && !(await queue.keepsRejected())) return delivered;
          // With this option SQS redelivers at once. Without it, the visibility timeout is the pause.
          if ('error' in result && terminateVisibilityTimeout !== false) await pause();
          return returnOrThrow(result);
        },
      };
    },
  };
};

/** A message reads the same whether or not SNS has wrapped it. */
function readContents(message: SqsMessage): Contents {
  const { MessageId: id = '', Body } = message;
  const body = parse(Body);
  const envelope = isSnsEnvelope(body) ? body : undefined;
  const payload = envelope ? parse(envelope.Message) : body;
  const MessageAttributes = {
    ...message.MessageAttributes,
    ...(envelope && readEnvelopeAttributes(envelope)),
  };
  return {
    payload,
    // A path may also name a field of the SQS message, such as MessageId.
    pathStart: { ...(typeof payload === 'object' && payload), ...message, MessageAttributes },
    content: [envelope?.Message ?? Body],
    headers: () => toHeaders({ MessageAttributes }),
    // It is the same in each redelivery, but not when a sender sends twice.
    messageId: (isRequired) => (isRequired ? undefined : (envelope?.MessageId ?? id)),
    former: { id, envelope: envelope && Body },
  };
}

function asksForRedelivery(
  { MessageId }: SqsMessage,
  result: unknown,
  { warn }: ConsumerHost,
): boolean {
  if (Object(result) !== result) return false;
  const returned = result as SqsMessage;
  if (returned.MessageId === undefined && Object.keys(returned).length > 0) {
    warn(
      'returned an object that has no MessageId, so SQS redelivers the message and it runs again. ' +
        'Return nothing when it has succeeded, and {} to ask for a redelivery.',
    );
  }
  return returned.MessageId !== MessageId;
}

function isSnsEnvelope(body: unknown): body is SnsEnvelope {
  const { Type, TopicArn, MessageId, Message } = Object(body) as Partial<SnsEnvelope>;
  return (
    Type === 'Notification' &&
    [TopicArn, MessageId, Message].every((field) => typeof field === 'string')
  );
}

function toHeaders({ MessageAttributes = {} }: SqsMessage): [string, unknown][] {
  return Object.entries(MessageAttributes).map(([name, { StringValue, BinaryValue }]) => [
    name,
    BinaryValue ? Buffer.from(BinaryValue) : StringValue,
  ]);
}

/** As SQS would give them under raw delivery. */
function readEnvelopeAttributes({
  MessageAttributes,
}: SnsEnvelope): SqsMessage['MessageAttributes'] {
  return Object.fromEntries(
    Object.entries(MessageAttributes ?? {}).map(([name, { Type, Value }]) => [
      name,
      Type === 'Binary' ? { BinaryValue: Buffer.from(Value, 'base64') } : { StringValue: Value },
    ]),
  );
}

/** A body may be any text. */
function parse(body = ''): unknown {
  try {
    return JSON.parse(body);
  } catch {
    return body;
  }
}

interface SqsConsumer {
  readonly visibilityTimeout?: number;
  readonly alwaysAcknowledge?: boolean;
  readonly shouldDeleteMessages?: boolean;
  readonly terminateVisibilityTimeout?: unknown;
  changeVisibilityTimeout(message: object, seconds: number): Promise<unknown>;
}

type Attributes = Partial<Record<'RedrivePolicy' | 'VisibilityTimeout', string>>;

interface SqsService {
  readonly consumers: Map<string, { instance: SqsConsumer }>;
  getQueueAttributes(name: string): Promise<Attributes>;
}

/** Seconds, as SQS has it. */
const DEFAULT_VISIBILITY = 30;
/** Milliseconds. A message that waits for less costs no request. */
const FIRST_EXTENSION = 500;

/** One consumer's queue. SQS is asked about it only when a message waits or is rejected. */
class SqsQueue {
  readonly consumer: SqsConsumer;
  private readonly waiting = new WeakSet<object>();
  private readonly changeVisibility: SqsConsumer['changeVisibilityTimeout'];
  private attributes?: Promise<Attributes | undefined>;

  private constructor(
    private readonly service: SqsService,
    private readonly name: string,
  ) {
    const consumer = (service.consumers.get(name) as { instance: SqsConsumer }).instance;
    this.consumer = consumer;
    this.changeVisibility = consumer.changeVisibilityTimeout.bind(consumer);
    // After its handleMessageTimeout, the consumer may hand back a message that only the library has kept waiting.
    consumer.changeVisibilityTimeout = async (message, seconds): Promise<unknown> =>
      this.waiting.has(message) || this.changeVisibility(message, seconds);
  }

  static find(name: string, { providers }: ConsumerHost): SqsQueue | undefined {
    const services = providers(
      isClassWith('getQueueAttributes', 'getProducerQueueSize'),
    ) as SqsService[];
    const service = services.find(({ consumers }) => consumers.get(name)?.instance);
    return service && new SqsQueue(service, name);
  }

  /** With no redrive policy, a rejected message comes back until it expires, and blocks its FIFO group. */
  async keepsRejected(): Promise<boolean> {
    const attributes = await this.readAttributes();
    return !attributes || attributes.RedrivePolicy !== undefined;
  }

  /** Keeps the message from other consumers while it waits, since each receive counts towards the redrive policy. */
  hideWhileWaiting(message: object): Acknowledger {
    const extend = async (): Promise<number> => {
      const given =
        this.consumer.visibilityTimeout ?? (await this.readAttributes())?.VisibilityTimeout;
      const seconds = Number(given) || DEFAULT_VISIBILITY;
      // The consumer reports a failure to the app's listener, and throws if there is none.
      if (this.waiting.has(message)) {
        await this.changeVisibility(message, seconds).catch(() => undefined);
      }
      return (seconds * 1000) / 3;
    };
    this.waiting.add(message);
    const endWait = (): void => void this.waiting.delete(message);
    return combine(repeatWhileWaiting(FIRST_EXTENSION, extend), {
      start: endWait,
      finish: endWait,
    });
  }

  /** Undefined if SQS does not say, as when the app's role may not ask. */
  private readAttributes(): Promise<Attributes | undefined> {
    return (this.attributes ??= this.service
      .getQueueAttributes(this.name)
      .catch(() => (this.attributes = undefined)));
  }
}
