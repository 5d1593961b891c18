import { ManualAck, type Request, type Settlement } from './manual-ack.js';
import { deliveredOnce, type Transport } from './transport.js';

interface RabbitContext {
  getMessage?(): AmqpMessage | undefined;
  getPattern(): string;
}

/** What the server knows of a message's queue. */
interface Source {
  readonly queueOptions?: QueueOptions;
  countHandlers(pattern: string): number;
}

const unacknowledged = new WeakMap<object, { manualAck: ManualAck; source: Source }>();

export const rabbitmq: Transport<RabbitContext> = {
  recognizes: (context) => context.getMessage?.()?.properties !== undefined,
  describe(received) {
    const { context } = received;
    const raw = context.getMessage?.() ?? {};
    const isAwaited = received.isAwaited && raw.properties?.replyTo !== undefined;
    const message = {
      ...deliveredOnce({ ...received, isAwaited }, () => headersOf(raw)),
      messageId: () => messageIdOf(raw),
    };
    const expected = unacknowledged.get(raw);
    if (!expected) return message;
    const { manualAck, source } = expected;
    return {
      ...message,
      redelivery: isAwaited || manualAck.isGone ? message.redelivery : 'counted',
      keepsRejected: () => !manualAck.isGone && hasDeadLetterExchange(source.queueOptions),
      takeCustody: (terms) =>
        manualAck.enter(source.countHandlers(context.getPattern()), terms, isAwaited),
    };
  },
};

/** Notes that this message must be acknowledged by hand, which a handler's context does not say. */
export function expectManualAck(message: object, channel: Channel, source: Source): void {
  const manualAck = new ManualAck((settlement) => settle(channel, message, settlement));
  oversee([channel], message, (request) => manualAck.request(request));
  unacknowledged.set(message, { manualAck, source });
}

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

const overseers = new WeakMap<object, (request: Request) => void>();
/** The methods that each channel had before it was watched. */
const realMethods = new WeakMap<Channel, Channel>();

export function headersOf(message: AmqpMessage | undefined): [string, unknown][] {
  return Object.entries(message?.properties?.headers ?? {});
}

/** Its sender sets it, if anybody does. */
export function messageIdOf(message: AmqpMessage | undefined): string | undefined {
  return message?.properties?.messageId || undefined;
}

/** A client is not told of an exchange that a policy sets. */
export function hasDeadLetterExchange(options: QueueOptions | undefined): boolean {
  const exchange = options?.deadLetterExchange ?? options?.arguments?.['x-dead-letter-exchange'];
  return exchange !== undefined;
}

/** Has whatever settles this message on one of the channels go through `overseer`. */
export function oversee(
  channels: Channel[],
  message: object,
  overseer: (request: Request) => void,
): void {
  overseers.set(message, overseer);
  for (const channel of channels) if (!realMethods.has(channel)) watch(channel);
}

/** Goes past the message's overseer. */
export function settle(channel: Channel, message: object, settlement: Settlement): void {
  const real = realMethods.get(channel) ?? channel;
  if (settlement === 'ack') real.ack(message);
  // From RabbitMQ 4.3 on, a reject counts towards the delivery limit, and a nack does not.
  else if (settlement === 'retry') real.reject(message, true);
  else real.nack(message, false, settlement === 'requeue');
}

function watch(channel: Channel): void {
  const real: Channel = {
    ack: channel.ack.bind(channel),
    nack: channel.nack.bind(channel),
    reject: channel.reject.bind(channel),
  };
  realMethods.set(channel, real);
  for (const method of ['ack', 'nack', 'reject'] as const) {
    channel[method] = (message, ...flags): void => {
      const overseer = overseers.get(message);
      if (!overseer) return real[method](message, ...flags);
      const [allUpTo = false, requeue = true] = method === 'reject' ? [false, ...flags] : flags;
      overseer({
        settlement: method === 'ack' ? 'ack' : requeue ? 'requeue' : 'dead-letter',
        coversOthers: allUpTo,
        send: (instead) =>
          instead ? settle(channel, message, instead) : real[method](message, ...flags),
      });
    };
  }
}
