// Checked against @ssut/nestjs-sqs 3.0, and the sqs-consumer 11 that it uses.
import { BY_BROKER } from '../message.js';
import { passOn, type ConsumerAdapter, type ConsumerHost } from './consumer.js';

interface SqsMessage {
  readonly MessageId?: string;
  readonly Body?: string;
  readonly MessageAttributes?: Record<string, { StringValue?: string; BinaryValue?: Uint8Array }>;
}

interface ConsumerOptions {
  readonly name?: string;
  readonly alwaysAcknowledge?: boolean;
  readonly shouldDeleteMessages?: boolean;
  readonly terminateVisibilityTimeout?: unknown;
}

const HANDLER = Symbol.for('SQS_CONSUMER_METHOD');
const MODULE_OPTIONS = Symbol.for('SQS_OPTIONS');

/** `@SqsMessageHandler`. A message is deleted unless its handler throws, or returns an object that does not name it. */
export const sqs: ConsumerAdapter = (key, handler: { name: string; batch?: boolean }) => {
  if (key !== HANDLER) return undefined;
  let options: ConsumerOptions | undefined;
  return {
    isEvent: true,
    hasHeaders: true,
    isBatch: handler.batch,
    describe([delivered], host) {
      const messages = [delivered].flat() as SqsMessage[];
      const [first] = messages;
      if (first?.MessageId === undefined) return undefined;
      options ??= optionsOf(handler.name, host);
      const {
        alwaysAcknowledge,
        shouldDeleteMessages,
        terminateVisibilityTimeout = false,
      } = options;
      const resultCounts = !alwaysAcknowledge && shouldDeleteMessages !== false;
      return {
        get payload(): unknown {
          return parse(first.Body);
        },
        content: messages.map(({ Body }) => Body),
        redelivery: BY_BROKER,
        place: `id ${first.MessageId}`,
        headers: () => attributesOf(first),
        // It is the same in each redelivery, but not when a sender sends twice.
        spareKey: (isRequired) => (isRequired ? undefined : first.MessageId),
        takeCustody: () => ({
          wasGivenBack: ([result]) => resultCounts && keepsAny(messages, result, host),
        }),
        async answer(ending, pause): Promise<unknown> {
          if (ending.outcome === 'settled') return delivered;
          // Otherwise the visibility timeout is the pause.
          if ('error' in ending && terminateVisibilityTimeout !== false) await pause();
          return passOn(ending);
        },
      };
    },
  };
};

function optionsOf(name: string, { providers }: ConsumerHost): ConsumerOptions {
  const modules = providers((token) => token === MODULE_OPTIONS) as {
    consumers?: ConsumerOptions[];
  }[];
  return (
    modules.flatMap(({ consumers = [] }) => consumers).find((each) => each.name === name) ?? {}
  );
}

function keepsAny(messages: SqsMessage[], result: unknown, { warn }: ConsumerHost): boolean {
  if (Object(result) !== result) return false;
  const returned = [result].flat().map((each) => Object(each) as SqsMessage);
  if (returned.some((each) => each.MessageId === undefined && Object.keys(each).length > 0)) {
    warn(
      'returned an object that has no MessageId, so SQS redelivers the message and it runs again. ' +
        'Return nothing when it has succeeded, and {} to ask for a redelivery.',
    );
  }
  return messages.some(({ MessageId }) => !returned.some((each) => each.MessageId === MessageId));
}

function attributesOf({ MessageAttributes = {} }: SqsMessage): [string, unknown][] {
  return Object.entries(MessageAttributes).map(([name, { StringValue, BinaryValue }]) => [
    name,
    BinaryValue ? Buffer.from(BinaryValue) : StringValue,
  ]);
}

/** A body may be any text. */
function parse(body = ''): unknown {
  try {
    return JSON.parse(body);
  } catch {
    return body;
  }
}
