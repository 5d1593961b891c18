import type { ExecutionContext } from '@nestjs/common';
import type { Pauses } from '../engine/timers.js';

type Settle = (message: object, ...flags: boolean[]) => void;
type Channel = Record<'ack' | 'nack' | 'reject', Settle>;

/** The members of Nest's ServerRMQ that are read here, which are the same from Nest 10 to 12. */
export interface RabbitServer {
  readonly options?: { noAck?: boolean };
  getHandlerByPattern(pattern: string): { next?: unknown } | null;
  handleMessage(this: RabbitServer, message: object | null, channel: Channel): unknown;
}

/** What a handler's outcome asks of the broker. A later one in this list outranks an earlier one. */
const SETTLEMENTS = ['ack', 'dead-letter', 'requeue'] as const;
export type Settlement = (typeof SETTLEMENTS)[number];

const deliveries = new WeakMap<object, Delivery>();
const watched = new WeakSet<object>();

/** A message under manual acknowledgement. The library settles it when a handler did not run. */
export class Delivery {
  settledBy?: keyof Channel;
  /** Only a message that a protected handler has met is guarded against being settled twice. */
  isGuarded = false;
  private running = 0;
  private someoneFailed = false;
  private owed?: Settlement;

  constructor(
    private readonly server: RabbitServer,
    private readonly message: object,
    private readonly channel: Channel,
  ) {}

  static enter(context: ExecutionContext): Delivery | undefined {
    const message = context.getArgByIndex<{ getMessage?(): object } | undefined>(1)?.getMessage?.();
    const delivery = message && deliveries.get(message);
    if (!delivery) return undefined;
    delivery.isGuarded = true;
    delivery.running++;
    return delivery;
  }

  /** Whether the handler gave the message back. Among several handlers, nobody can say which did. */
  wasTurnedDown(context: ExecutionContext): boolean {
    if (this.settledBy === undefined || this.settledBy === 'ack') return false;
    const pattern = context.getArgByIndex<{ getPattern(): string }>(1).getPattern();
    return !this.server.getHandlerByPattern(pattern)?.next;
  }

  /** The last of the message's handlers to leave settles it, if one is owed and none has. */
  leave(outcome: Settlement | 'ran' | 'failed', pause: number, pauses: Pauses): void {
    if (outcome === 'failed') this.someoneFailed = true;
    else if (outcome !== 'ran') this.owe(outcome);
    if (--this.running > 0 || this.owed === undefined) return;

    if (this.someoneFailed) this.owe('requeue');
    // The broker redelivers at once, so without the pause this would be a hot loop.
    if (this.owed === 'requeue') void pauses.take(pause).then(() => this.settle());
    else this.settle();
  }

  private owe(settlement: Settlement): void {
    if (SETTLEMENTS.indexOf(settlement) >= SETTLEMENTS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }

  private settle(): void {
    try {
      if (this.owed === 'ack') this.channel.ack(this.message);
      else this.channel.nack(this.message, false, this.owed === 'requeue');
    } catch {
      // The channel has closed, so the broker has requeued the message itself.
    }
  }
}

/**
 * A handler's context does not say whether acknowledgement is manual, and an ack that was not
 * asked for closes the channel. Only the server knows, so its deliveries are noted as they pass.
 */
export function watchDeliveries(prototype: RabbitServer): void {
  if (watched.has(prototype)) return;
  watched.add(prototype);
  const handleMessage = Reflect.get(prototype, 'handleMessage');
  prototype.handleMessage = function (message, channel): unknown {
    if (message && this.options?.noAck === false) {
      deliveries.set(message, new Delivery(this, message, channel));
      watchSettlements(channel);
    }
    return handleMessage.call(this, message, channel);
  };
}

function watchSettlements(channel: Channel): void {
  if (watched.has(channel)) return;
  watched.add(channel);
  for (const method of ['ack', 'nack', 'reject'] as const) {
    const settle = channel[method].bind(channel);
    channel[method] = (message, ...flags): void => {
      const delivery = deliveries.get(message);
      // Settling a message twice closes the channel.
      if (delivery?.isGuarded && delivery.settledBy) return;
      if (delivery) delivery.settledBy = method;
      settle(message, ...flags);
    };
  }
}
