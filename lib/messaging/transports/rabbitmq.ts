import { BY_BROKER, LEFT_TO_SENDER } from '../message.js';
import { headersOf, type AmqpMessage, type Channel } from './amqp-channel.js';
import { ManualAck } from './manual-ack.js';
import { deliveredOnce, type Transport } from './transport.js';

interface RabbitContext {
  getMessage?(): AmqpMessage | undefined;
  getPattern(): string;
}

const unacknowledged = new WeakMap<object, ManualAck>();

export const rabbitmq: Transport<RabbitContext> = {
  recognizes: (context) => context.getMessage?.()?.properties !== undefined,
  describe(received) {
    const { context, isAwaited } = received;
    const raw = context.getMessage?.() ?? {};
    const message = { ...deliveredOnce(received), headers: () => headersOf(raw) };
    const manualAck = unacknowledged.get(raw);
    if (!manualAck) return message;
    return {
      ...message,
      redelivery: isAwaited ? LEFT_TO_SENDER : BY_BROKER,
      takeCustody: (terms) => manualAck.enter(context.getPattern(), terms),
    };
  },
};

/** Notes that this message must be acknowledged by hand, which a handler's context does not say. */
export function expectManualAck(
  message: object,
  channel: Channel,
  countHandlers: (pattern: string) => number,
): void {
  unacknowledged.set(message, new ManualAck(message, channel, countHandlers));
}
