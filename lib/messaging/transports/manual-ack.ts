import { AsyncLocalStorage } from 'node:async_hooks';
import type { Custody, DeliveryOutcome, Terms } from '../message.js';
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

/** One protected handler's part in a message, from before its claim until it has finished. */
interface Part {
  readonly terms: Terms;
  /** Set once the handler has started. */
  run?: { readonly isInTransaction: () => boolean };
  /** How the handler has settled the message. */
  verdict?: Settlement;
  /** The app answered a timeout before the handler had started, so the library settles the message after all. */
  isOverruled?: boolean;
}

/** After a timeout, only this tells the handler's nack from a filter's. Without interceptors it is never started. */
const runningPart = new AsyncLocalStorage<Part>();

/** One message, shared by all the handlers of its event. The library settles it if no handler does. */
export class ManualAck {
  /** Undefined until a protected handler meets the message. */
  private terms?: Terms;
  private readonly parts = new Set<Part>();
  private handlers = 0;
  private finished = 0;
  private someoneFailed = false;
  private isAckHeld = false;
  private isSettled = false;
  private owed?: Settlement;

  constructor(
    private readonly message: object,
    private readonly channel: Channel,
    private readonly countHandlers: (pattern: string) => number,
  ) {
    oversee([channel], message, (request) => this.settleOnce(request));
  }

  enter(pattern: string, terms: Terms): Custody {
    const part: Part = { terms };
    this.parts.add(part);
    this.terms = terms;
    this.handlers = Math.max(1, this.countHandlers(pattern));
    return {
      start: (isInTransaction) => void (part.run = { isInTransaction }),
      around: terms.caller.mayLeave ? (call) => runningPart.run(part, call) : undefined,
      // Among several handlers, nobody can say which one gave the message back.
      wasGivenBack: () => this.handlers === 1 && (part.verdict ?? 'ack') !== 'ack',
      finish: (outcome) => this.finish(part, outcome),
    };
  }

  /** The last handler to finish settles the message, if that is owed and no handler has done it. */
  private finish(part: Part, outcome: DeliveryOutcome): void {
    this.parts.delete(part);
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'not committed' && this.isAckHeld) this.owe('requeue');
    else if (outcome === 'failed' || outcome === 'not committed') this.someoneFailed = true;
    else if (part.isOverruled) {
      this.owe(outcome === 'ran' ? 'ack' : (SETTLEMENT_OF[outcome] ?? 'requeue'));
    } else this.owe(SETTLEMENT_OF[outcome]);
    if (this.parts.size > 0 || this.isSettled) return;

    const isOnlyFailure = this.owed === undefined;
    // A handler that acknowledges and then throws has chosen to drop its message.
    if (this.someoneFailed && !this.isAckHeld) this.owe('requeue');
    const { owed, channel, message } = this;
    if (owed === undefined) return;
    if (!isOnlyFailure && this.finished >= this.handlers) return settle(channel, message, owed);
    // An exception filter may yet settle it, or a handler that is unprotected or still in a guard.
    const { pauses, policy } = part.terms;
    void pauses.take(policy.lease, { holdProcess: false }).then((elapsed) => {
      if (elapsed && this.parts.size === 0) settle(channel, message, this.owed ?? owed);
    });
  }

  private settleOnce(request: Request): void {
    const { settlement } = request;
    if (!this.terms) {
      this.isSettled = true;
      return request.send();
    }
    const parts = [...this.parts];
    for (const part of parts) noteVerdict(part, settlement);
    // Settling a message twice closes the channel.
    if (this.isSettled) return;
    if (settlement === 'ack' && parts.some((part) => part.run?.isInTransaction())) {
      this.isAckHeld = true;
      return this.owe('ack');
    }
    // The app's answer to a timeout must not drop a message that only the library has kept waiting.
    const untried = parts.find((part) => part.terms.caller.hasLeft && !part.run);
    if (untried && this.handlers === 1) return void (untried.isOverruled = true);
    this.isSettled = true;
    sendPaced(request, untried ? 'requeue' : settlement, this.terms);
  }

  private owe(settlement: Settlement | undefined): void {
    if (settlement && RANKS.indexOf(settlement) >= RANKS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }
}

function noteVerdict(part: Part, settlement: Settlement): void {
  const { mayLeave, hasLeft } = part.terms.caller;
  const isAnothers = mayLeave && hasLeft && runningPart.getStore() !== part;
  if (part.run && !isAnothers) part.verdict ??= settlement;
}
