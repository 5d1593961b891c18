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
  return (
    transport?.describe(received as Received<never>) ?? {
      payload,
      isAwaited,
      redelivery: LEFT_TO_SENDER,
    }
  );
}
