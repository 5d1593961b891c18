// Finds the adapter for a message of one of Nest's transports. Those that acknowledge nothing are here too.
// Checked against mqtt 5.17, @nats-io/transport-node 3.4 and ioredis 6.2.
import { grpc } from './grpc.js';
import { jetStream } from './jetstream.js';
import { kafka } from './kafka.js';
import { rabbitmq } from './rabbitmq.js';
import {
  describeDeliveredOnce,
  readMetadata,
  type Received,
  type RpcMessage,
  type Transport,
} from './transport.js';

const tcp: Transport<{ getSocketRef?(): unknown }> = {
  recognizes: (context) => context.getSocketRef !== undefined,
  describe: (received) => describeDeliveredOnce(received, () => readMetadata(received.context)),
};

const redis: Transport<{ getChannel?(): unknown }> = {
  // A custom transport's context may give a channel too, but not as its name.
  recognizes: (context) => typeof context.getChannel?.() === 'string',
  describe: (received) => describeDeliveredOnce(received, () => readMetadata(received.context)),
};

const nats: Transport<{ getHeaders?(): Iterable<[string, string[]]> | undefined }> = {
  recognizes: (context) => context.getHeaders !== undefined,
  describe: (received) =>
    describeDeliveredOnce(received, () => received.context.getHeaders?.() ?? []),
};

/** At any QoS, the client acknowledges a message before Nest has handled it. */
const mqtt: Transport<{ getPacket?(): { properties?: { userProperties?: object } } }> = {
  recognizes: (context) => context.getPacket !== undefined,
  // MQTT 5 has user properties, and earlier versions have nothing like a header.
  describe: (received) =>
    describeDeliveredOnce(received, () =>
      Object.entries(received.context.getPacket?.().properties?.userProperties ?? {}),
    ),
};

const TRANSPORTS: Transport[] = [nats, rabbitmq, kafka, mqtt, grpc, redis, tcp, jetStream];

export function describeMessage(received: Received<unknown>): RpcMessage {
  const { context } = received;
  const transport = TRANSPORTS.find((each) => context && each.recognizes(context as never));
  const message = transport?.describe(received as Received<never>) ?? describeCustom(received);
  return Object.assign(message, { pattern: message.pattern ?? readPattern(context) });
}

/** A custom transport gets each refusal as an error, and decides what becomes of the message. */
function describeCustom({ payload, context, isAwaited }: Received<unknown>): RpcMessage {
  return {
    payload,
    isAwaited,
    redelivery: 'free',
    keepsRejected: () => true,
    repliesWithRefusal: () => true,
    headers: () => readMetadata(context),
    createAcknowledger: ({ warn }) => ({
      finish(outcome): void {
        if (outcome === 'settled' && !isAwaited) {
          warn(
            'skipped a duplicate on a custom transport, where the library cannot acknowledge it. If the handler ' +
              'acknowledges its messages, do that in an interceptor instead, which runs for a duplicate too.',
          );
        }
        if (outcome === 'again later' && !isAwaited) {
          warn(
            'could not handle an event yet, and threw a retryable RpcException at its custom transport. ' +
              'The event is lost unless that transport, or an exception filter, has it delivered again.',
          );
        }
      },
    }),
  };
}

/** Each of Nest's contexts gives the pattern through one of these getters. */
function readPattern(context: unknown): string | undefined {
  const getters = Object(context) as Partial<Record<string, () => unknown>>;
  const name = ['getPattern', 'getTopic', 'getSubject', 'getChannel'].find((each) => getters[each]);
  const pattern = name && getters[name]?.();
  return typeof pattern === 'string' ? pattern : undefined;
}
