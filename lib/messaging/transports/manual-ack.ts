import type { Acknowledgement, DeliveryOutcome, Pacing } from '../message.js';
import {
  oversee,
  sendPaced,
  settle,
  type Channel,
  type Request,
  type Settlement,
} from './amqp-channel.js';

/** Of what the handlers of one message ask for, a later one in this list outranks an earlier one. */
const RANKS: Settlement[] = ['ack', 'dead-letter', 'requeue'];

const SETTLEMENT_OF: Partial<Record<DeliveryOutcome, Settlement>> = {
  settled: 'ack',
  never: 'dead-letter',
  'again later': 'requeue',
};

/** One message, shared by all the handlers of its event. The library settles it if no handler does. */
export class ManualAck {
  /** Undefined until a protected handler meets the message. */
  private pacing?: Pacing;
  private handlers = 0;
  private running = 0;
  private finished = 0;
  private someoneFailed = false;
  private isAckHeld = false;
  private owed?: Settlement;
  private settledAs?: Settlement;
  private readonly holds: (() => boolean)[] = [];

  constructor(
    private readonly message: object,
    private readonly channel: Channel,
    private readonly countHandlers: (pattern: string) => number,
  ) {
    oversee([channel], message, (request) => this.settleOnce(request));
  }

  /** Among several handlers, nobody can say which one gave the message back. */
  get wasGivenBack(): boolean {
    return this.settledAs !== undefined && this.settledAs !== 'ack' && this.handlers === 1;
  }

  enter(pattern: string, pacing: Pacing): Acknowledgement {
    this.pacing = pacing;
    this.handlers = Math.max(1, this.countHandlers(pattern));
    this.running++;
    return {
      holdAckWhile: (isInTransaction) => void this.holds.push(isInTransaction),
      finish: (outcome) => this.finish(outcome, pacing),
    };
  }

  /** The last handler to finish settles the message, if that is owed and no handler has done it. */
  private finish(outcome: DeliveryOutcome, { policy, pauses }: Pacing): void {
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'not committed' && this.isAckHeld) this.owe('requeue');
    else if (outcome === 'failed' || outcome === 'not committed') this.someoneFailed = true;
    else this.owe(SETTLEMENT_OF[outcome]);
    if (--this.running > 0 || this.settledAs) return;

    const isOnlyFailure = this.owed === undefined;
    // A handler that acknowledges and then throws has chosen to drop its message.
    if (this.someoneFailed && !this.isAckHeld) this.owe('requeue');
    const { owed, channel, message } = this;
    if (owed === undefined) return;
    if (!isOnlyFailure && this.finished >= this.handlers) return settle(channel, message, owed);
    // An exception filter may yet settle it, or a handler that is unprotected or still in a guard.
    void pauses.take(policy.lease, { holdProcess: false }).then((elapsed) => {
      if (elapsed && this.running === 0) settle(channel, message, this.owed ?? owed);
    });
  }

  private settleOnce(request: Request): void {
    const { settlement } = request;
    if (!this.pacing) {
      this.settledAs = settlement;
      return request.send();
    }
    // Settling a message twice closes the channel.
    if (this.settledAs) return;
    if (settlement === 'ack' && this.running > 0 && this.holds.some((isHeld) => isHeld())) {
      this.isAckHeld = true;
      return this.owe('ack');
    }
    this.settledAs = settlement;
    sendPaced(request, settlement, this.pacing);
  }

  private owe(settlement: Settlement | undefined): void {
    if (settlement && RANKS.indexOf(settlement) >= RANKS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }
}
