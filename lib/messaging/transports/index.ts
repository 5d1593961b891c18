import { LEFT_TO_SENDER } from '../message.js';
import { grpc } from './grpc.js';
import { kafka } from './kafka.js';
import { mqtt } from './mqtt.js';
import { nats } from './nats.js';
import { rabbitmq } from './rabbitmq.js';
import { redis } from './redis.js';
import { tcp } from './tcp.js';
import type { Received, RpcMessage, Transport } from './transport.js';

const TRANSPORTS: Transport[] = [nats, rabbitmq, kafka, mqtt, grpc, redis, tcp];

/** A custom transport gets each refusal as an error, and decides what becomes of the message. */
export function describeMessage(received: Received<unknown>): RpcMessage {
  const { payload, context, isAwaited } = received;
  const transport = TRANSPORTS.find((each) => context && each.recognizes(context as never));
  const message = transport?.describe(received as Received<never>);
  return Object.assign(message ?? { payload, isAwaited, redelivery: LEFT_TO_SENDER }, {
    pattern: patternIn(context),
  });
}

/** Each of Nest's contexts has one of these. */
function patternIn(context: unknown): string | undefined {
  const getters = Object(context) as Partial<Record<string, () => unknown>>;
  const name = ['getPattern', 'getTopic', 'getSubject', 'getChannel'].find((each) => getters[each]);
  const pattern = name && getters[name]?.();
  return typeof pattern === 'string' ? pattern : undefined;
}
