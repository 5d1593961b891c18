// Nest's RabbitMQ transport, and the channels of amqplib.
// Checked against amqplib 2.4, and RabbitMQ 3.10 with quorum queues.
//
// The broker closes a channel that keeps a message past its `consumer_timeout`, by default 30 minutes, so
// `maxHoldTime` must be shorter. If a handler throws and nobody settles its message within one `lease`, it is requeued.
import { ManualAck, type SettleRequest, type Settlement } from './manual-ack.js';
import { describeDeliveredOnce, type Transport } from './transport.js';

type Settle = (message: object, ...flags: (boolean | undefined)[]) => void;
export type Channel = Record<'ack' | 'nack' | 'reject', Settle>;

export interface AmqpMessage {
  readonly fields?: { readonly routingKey?: string };
  readonly properties?: {
    readonly headers?: object;
    readonly messageId?: string;
    readonly replyTo?: string;
  };
}

export interface QueueOptions {
  readonly deadLetterExchange?: string;
  readonly arguments?: Record<string, unknown>;
}

interface RabbitContext {
  getMessage?(): AmqpMessage | undefined;
  getPattern(): string;
}

/** What the server knows of a message's queue. */
interface QueueInfo {
  readonly queueOptions?: QueueOptions;
  countHandlers(pattern: string): number;
}

const unacknowledged = new WeakMap<object, { manualAck: ManualAck; queue: QueueInfo }>();

export const rabbitmq: Transport<RabbitContext> = {
  recognizes: (context) => context.getMessage?.()?.properties !== undefined,
  describe(received) {
    const { context } = received;
    const raw = context.getMessage?.() ?? {};
    const isAwaited = received.isAwaited && raw.properties?.replyTo !== undefined;
    const message = {
      ...describeDeliveredOnce({ ...received, isAwaited }, () => readHeaders(raw)),
      messageId: () => readMessageId(raw),
    };
    const expected = unacknowledged.get(raw);
    if (!expected) return message;
    const { manualAck, queue } = expected;
    return {
      ...message,
      redelivery: isAwaited || manualAck.isGone ? message.redelivery : 'counted',
      keepsRejected: () => !manualAck.isGone && hasDeadLetterExchange(queue.queueOptions),
      createAcknowledger: (delivery) =>
        manualAck.join(queue.countHandlers(context.getPattern()), delivery, isAwaited),
    };
  },
};

/** Notes that this message must be acknowledged by hand, which a handler's context does not say. */
export function expectManualAck(message: object, channel: Channel, queue: QueueInfo): void {
  const manualAck = new ManualAck((settlement) => settle(channel, message, settlement));
  interceptAcks([channel], message, (request) => manualAck.request(request));
  unacknowledged.set(message, { manualAck, queue });
}

// The rest is shared with the adapter for golevelup.

const interceptors = new WeakMap<object, (request: SettleRequest) => void>();
/** The methods that each channel had before it was wrapped. */
const realMethods = new WeakMap<Channel, Channel>();

export function readHeaders(message: AmqpMessage | undefined): [string, unknown][] {
  return Object.entries(message?.properties?.headers ?? {});
}

/** The broker makes none up, so it is there only if the sender has set it. */
export function readMessageId(message: AmqpMessage | undefined): string | undefined {
  return message?.properties?.messageId || undefined;
}

/** It misses an exchange that a policy sets, since the broker does not tell its clients of that. */
export function hasDeadLetterExchange(options: QueueOptions | undefined): boolean {
  const exchange = options?.deadLetterExchange ?? options?.arguments?.['x-dead-letter-exchange'];
  return exchange !== undefined;
}

/** From now on, an ack, nack or reject of this message on any of the channels goes to `intercept` instead. */
export function interceptAcks(
  channels: Channel[],
  message: object,
  intercept: (request: SettleRequest) => void,
): void {
  interceptors.set(message, intercept);
  for (const channel of channels) if (!realMethods.has(channel)) wrapChannel(channel);
}

/** Sends a settlement to the broker, without it being intercepted. */
function settle(channel: Channel, message: object, settlement: Settlement): void {
  const real = realMethods.get(channel) ?? channel;
  if (settlement === 'ack') real.ack(message);
  // From RabbitMQ 4.3 on, a reject counts towards the delivery limit, and a nack does not.
  else if (settlement === 'retry') real.reject(message, true);
  else real.nack(message, false, settlement === 'requeue');
}

function wrapChannel(channel: Channel): void {
  const real: Channel = {
    ack: channel.ack.bind(channel),
    nack: channel.nack.bind(channel),
    reject: channel.reject.bind(channel),
  };
  realMethods.set(channel, real);
  for (const method of ['ack', 'nack', 'reject'] as const) {
    channel[method] = (message, ...flags): void => {
      const intercept = interceptors.get(message);
      if (!intercept) return real[method](message, ...flags);
      const [allUpTo = false, requeue = true] = method === 'reject' ? [false, ...flags] : flags;
      intercept({
        settlement: method === 'ack' ? 'ack' : requeue ? 'requeue' : 'dead-letter',
        coversOthers: allUpTo,
        send: (instead) =>
          instead ? settle(channel, message, instead) : real[method](message, ...flags),
      });
    };
  }
}
