import { grpc } from './grpc.js';
import { kafka } from './kafka.js';
import { mqtt } from './mqtt.js';
import { nats } from './nats.js';
import { rabbitmq } from './rabbitmq.js';
import { asRpcException, type Transport } from './transport.js';

const TRANSPORTS: Transport[] = [nats, rabbitmq, kafka, mqtt, grpc];

/** TCP, Redis and custom transports, which have no headers and acknowledge nothing. */
const plain: Transport<unknown> = {
  recognizes: () => true,
  headers: () => [],
  spellRefusal: asRpcException,
};

export function transportOf(context: unknown): Transport<unknown> {
  const known = context ? TRANSPORTS.find((each) => each.recognizes(context as never)) : undefined;
  return known ?? plain;
}
