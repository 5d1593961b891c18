import type { Policy } from '../../core/engine/call.js';
import type { Pauses } from '../../core/engine/timers.js';
import {
  asRpcException,
  type Acknowledgement,
  type DeliveryOutcome,
  type Transport,
} from './transport.js';

type Settle = (message: object, ...flags: boolean[]) => void;
export type Channel = Record<'ack' | 'nack' | 'reject', Settle>;

interface RabbitContext {
  getMessage?(): { properties?: { headers?: object } } | undefined;
  getPattern(): string;
}

/** What the handlers of one message may ask for. A later one in this list outranks an earlier one. */
const SETTLEMENTS = ['settled', 'never', 'again later'] as const;
type Settlement = (typeof SETTLEMENTS)[number];

const unacknowledged = new WeakMap<object, ManualAck>();
const watchedChannels = new WeakSet<Channel>();

export const rabbitmq: Transport<RabbitContext> = {
  recognizes: (context) => context.getMessage?.()?.properties !== undefined,
  headers: (context) => Object.entries(context.getMessage?.()?.properties?.headers ?? {}),
  spellRefusal: asRpcException,
  acknowledgement: (context) =>
    unacknowledged.get(context.getMessage?.() ?? {})?.enter(context.getPattern()),
};

/** Notes that this message must be acknowledged by hand, which a handler's context does not say. */
export function expectManualAck(
  message: object,
  channel: Channel,
  countHandlers: (pattern: string) => number,
): void {
  unacknowledged.set(message, new ManualAck(message, channel, countHandlers));
  if (watchedChannels.has(channel)) return;
  watchedChannels.add(channel);
  for (const method of ['ack', 'nack', 'reject'] as const) {
    const settle = channel[method].bind(channel);
    channel[method] = (settled, ...flags): void => {
      const send = (): void => settle(settled, ...flags);
      const manualAck = unacknowledged.get(settled);
      if (manualAck) manualAck.settleOnce(method, send);
      else send();
    };
  }
}

/** One message, shared by all the handlers of its event. The library settles it if a handler did not run. */
class ManualAck implements Acknowledgement {
  private settledBy?: keyof Channel;
  /** Zero until a protected handler meets the message. */
  private handlers = 0;
  private running = 0;
  private finished = 0;
  private someoneFailed = false;
  private isAckHeld = false;
  private owed?: Settlement;
  private readonly holds: (() => boolean)[] = [];

  constructor(
    private readonly message: object,
    private readonly channel: Channel,
    private readonly countHandlers: (pattern: string) => number,
  ) {}

  enter(pattern: string): this {
    this.handlers = Math.max(1, this.countHandlers(pattern));
    this.running++;
    return this;
  }

  /** Among several handlers, nobody can say which one gave the message back. */
  get wasTurnedDown(): boolean {
    return this.settledBy !== undefined && this.settledBy !== 'ack' && this.handlers === 1;
  }

  holdAckWhile(isInTransaction: () => boolean): void {
    this.holds.push(isInTransaction);
  }

  /** The last handler to finish settles the message, if that is owed and no handler has done it. */
  finish(outcome: DeliveryOutcome, { retryAfter, lease }: Policy, pauses: Pauses): void {
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'not committed' && this.isAckHeld) this.owe('again later');
    else if (outcome === 'failed' || outcome === 'not committed') this.someoneFailed = true;
    else if (outcome !== 'ran' && outcome !== 'no key') this.owe(outcome);
    if (--this.running > 0 || this.owed === undefined) return;

    // A handler that acknowledges and then throws has chosen to drop its message.
    if (this.someoneFailed && !this.isAckHeld) this.owe('again later');
    if (this.finished < this.handlers) {
      // Another handler may still be in a guard, or be unprotected. It gets time to settle the message.
      void pauses
        .take(lease, { holdProcess: false })
        .then((elapsed) => elapsed && this.running === 0 && this.settle());
    } else if (this.owed === 'again later') {
      // The broker redelivers at once, so without the pause this would be a hot loop.
      void pauses.take(retryAfter).then(() => this.settle());
    } else {
      this.settle();
    }
  }

  settleOnce(method: keyof Channel, send: () => void): void {
    const isProtected = this.handlers > 0;
    // Settling a message twice closes the channel.
    if (isProtected && this.settledBy) return;
    if (method === 'ack' && this.running > 0 && this.holds.some((isHeld) => isHeld())) {
      this.isAckHeld = true;
      return this.owe('settled');
    }
    this.settledBy = method;
    try {
      send();
    } catch (error) {
      // The channel has closed, so the broker redelivers. If the handler threw now, it would run again.
      if (!isProtected) throw error;
    }
  }

  private owe(settlement: Settlement): void {
    if (SETTLEMENTS.indexOf(settlement) >= SETTLEMENTS.indexOf(this.owed ?? 'settled')) {
      this.owed = settlement;
    }
  }

  private settle(): void {
    if (this.owed === 'settled') this.channel.ack(this.message);
    else this.channel.nack(this.message, false, this.owed === 'again later');
  }
}
