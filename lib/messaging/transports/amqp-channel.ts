import type { Terms } from '../message.js';

type Settle = (message: object, ...flags: (boolean | undefined)[]) => void;
export type Channel = Record<'ack' | 'nack' | 'reject', Settle>;

export interface AmqpMessage {
  readonly fields?: { readonly routingKey?: string };
  readonly properties?: { readonly headers?: object };
}

export type Settlement = 'ack' | 'requeue' | 'dead-letter';

/** A call of the channel's `ack`, `nack` or `reject` that has not been sent yet. */
export interface Request {
  readonly settlement: Settlement;
  /** With `allUpTo` it settles earlier messages too. */
  readonly coversOthers: boolean;
  /** Sends it as it is, or another settlement in its place. */
  send(instead?: Settlement): void;
}

const overseers = new WeakMap<object, (request: Request) => void>();
const watchedChannels = new WeakSet<Channel>();

/** Has whatever settles this message on one of the channels go through `overseer`. */
export function oversee(
  channels: Channel[],
  message: object,
  overseer: (request: Request) => void,
): void {
  overseers.set(message, overseer);
  for (const channel of channels) if (!watchedChannels.has(channel)) watch(channel);
}

/** The broker redelivers at once, so a requeue without a pause would be a hot loop. */
export function sendPaced(
  request: Request,
  settlement: Settlement,
  { pauses, policy }: Terms,
): void {
  const send = (): void => {
    try {
      request.send(settlement === request.settlement ? undefined : settlement);
    } catch {
      // The channel has closed, so the broker redelivers. If the handler threw now, it would run again.
    }
  };
  if (settlement !== 'requeue' || request.coversOthers) send();
  else void pauses.take(policy.retryAfter).then(send);
}

export function headersOf(message: AmqpMessage | undefined): [string, unknown][] {
  return Object.entries(message?.properties?.headers ?? {});
}

function watch(channel: Channel): void {
  watchedChannels.add(channel);
  const real: Channel = {
    ack: channel.ack.bind(channel),
    nack: channel.nack.bind(channel),
    reject: channel.reject.bind(channel),
  };
  for (const method of ['ack', 'nack', 'reject'] as const) {
    channel[method] = (message, ...flags): void => {
      const overseer = overseers.get(message);
      if (!overseer) return real[method](message, ...flags);
      const [allUpTo = false, requeue = true] = method === 'reject' ? [false, ...flags] : flags;
      overseer({
        settlement: method === 'ack' ? 'ack' : requeue ? 'requeue' : 'dead-letter',
        coversOthers: allUpTo,
        send: (instead) =>
          instead ? settle(real, message, instead) : real[method](message, ...flags),
      });
    };
  }
}

export function settle(channel: Channel, message: object, settlement: Settlement): void {
  if (settlement === 'ack') channel.ack(message);
  else channel.nack(message, false, settlement === 'requeue');
}
