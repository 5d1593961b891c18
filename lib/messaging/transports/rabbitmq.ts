import type { ExecutionContext } from '@nestjs/common';
import type { Policy } from '../../core/engine/call.js';
import type { Pauses } from '../../core/engine/timers.js';

type Settle = (message: object, ...flags: boolean[]) => void;
type Channel = Record<'ack' | 'nack' | 'reject', Settle>;

/** Nest links the handlers of one event. */
interface Chain {
  readonly next?: Chain;
}

interface RabbitContext {
  getMessage(): object;
  getPattern(): string;
}

/** The members of Nest's ServerRMQ that are read here, which are the same from Nest 10 to 12. */
export interface RabbitServer {
  readonly options?: { noAck?: boolean };
  getHandlerByPattern(pattern: string): Chain | null;
  handleMessage(this: RabbitServer, message: object | null, channel: Channel): unknown;
}

/** What a handler's outcome asks of the broker. A later one in this list outranks an earlier one. */
const SETTLEMENTS = ['ack', 'dead-letter', 'requeue'] as const;
type Settlement = (typeof SETTLEMENTS)[number];

const deliveries = new WeakMap<object, Delivery>();
const watched = new WeakSet<object>();

/** How a protected handler dealt with a message: it `ran`, `failed`, had `no key`, or did not run. */
export type Outcome = Settlement | 'ran' | 'failed' | 'no key';

/** A message under manual acknowledgement. The library settles it when a handler did not run. */
export class Delivery {
  settledBy?: keyof Channel;
  /** Only a message that a protected handler has met is guarded against being settled twice. */
  isGuarded = false;
  private handlers = 0;
  private running = 0;
  private finished = 0;
  private someoneFailed = false;
  private owed?: Settlement;

  constructor(
    private readonly server: RabbitServer,
    private readonly message: object,
    private readonly channel: Channel,
  ) {}

  static enter(context: ExecutionContext): Delivery | undefined {
    const rabbit = context.getArgByIndex<Partial<RabbitContext> | undefined>(1);
    const message = rabbit?.getMessage?.();
    const delivery = message && deliveries.get(message);
    if (!delivery) return undefined;
    const pattern = (rabbit as RabbitContext).getPattern();
    delivery.handlers = lengthOf(delivery.server.getHandlerByPattern(pattern));
    delivery.isGuarded = true;
    delivery.running++;
    return delivery;
  }

  /** Whether the handler gave the message back. Among several handlers, nobody can say which did. */
  get wasTurnedDown(): boolean {
    return this.settledBy !== undefined && this.settledBy !== 'ack' && this.handlers <= 1;
  }

  /** The last of the message's handlers to leave settles it, if one is owed and none has. */
  leave(outcome: Outcome, { retryAfter, lease }: Policy, pauses: Pauses): void {
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'failed') this.someoneFailed = true;
    else if (outcome !== 'ran' && outcome !== 'no key') this.owe(outcome);
    if (--this.running > 0 || this.owed === undefined) return;

    if (this.someoneFailed) this.owe('requeue');
    if (this.finished < this.handlers) {
      // A sibling may be behind a guard still, or unprotected, and is given time to settle it.
      void pauses
        .take(lease, { holdProcess: false })
        .then((elapsed) => elapsed && this.running === 0 && this.settle());
    } else if (this.owed === 'requeue') {
      // The broker redelivers at once, so without the pause this would be a hot loop.
      void pauses.take(retryAfter).then(() => this.settle());
    } else {
      this.settle();
    }
  }

  private owe(settlement: Settlement): void {
    if (SETTLEMENTS.indexOf(settlement) >= SETTLEMENTS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }

  private settle(): void {
    if (this.owed === 'ack') this.channel.ack(this.message);
    else this.channel.nack(this.message, false, this.owed === 'requeue');
  }
}

function lengthOf(chain: Chain | null | undefined): number {
  return chain ? 1 + lengthOf(chain.next) : 0;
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
      try {
        settle(message, ...flags);
      } catch (error) {
        // The channel has closed and the broker redelivers. A handler that threw now would run again.
        if (!delivery?.isGuarded) throw error;
      }
    };
  }
}
