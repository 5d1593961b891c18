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
  /** How the handler has settled the message. It is not certain after a timeout, when a filter may have. */
  verdict?: { readonly settlement: Settlement; readonly isCertain: boolean };
}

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
      // Among several handlers, nobody can say which one gave the message back.
      wasGivenBack: () => this.handlers === 1 && hasGivenBack(part),
      finish: (outcome) => this.finish(part, outcome),
    };
  }

  /** The last handler to finish settles the message, if that is owed and no handler has done it. */
  private finish(part: Part, outcome: DeliveryOutcome): void {
    this.parts.delete(part);
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'not committed' && this.isAckHeld) this.owe('requeue');
    else if (outcome === 'failed' || outcome === 'not committed') this.someoneFailed = true;
    else this.owe(SETTLEMENT_OF[outcome]);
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
    this.isSettled = true;
    // The app's answer to a timeout must not drop a message that only the library has kept waiting.
    const isUntried = parts.some((part) => part.terms.caller.hasLeft && !part.run);
    sendPaced(request, isUntried ? 'requeue' : settlement, this.terms);
  }

  private owe(settlement: Settlement | undefined): void {
    if (settlement && RANKS.indexOf(settlement) >= RANKS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }
}

/** After a timeout a filter settles too, so the last word counts. In doubt, running again is better than losing the work. */
function noteVerdict(part: Part, settlement: Settlement): void {
  const { hasLeft, passesOnlyPayload } = part.terms.caller;
  if (!part.run || part.verdict?.isCertain || (hasLeft && passesOnlyPayload)) return;
  part.verdict = { settlement, isCertain: !hasLeft };
}

function hasGivenBack({ verdict, terms }: Part): boolean {
  if (!verdict || verdict.settlement === 'ack') return false;
  if (!verdict.isCertain) {
    terms.warn(
      'returned after a timeout with its message nacked, so it runs again. ' +
        'If it had succeeded, have it ack the message itself.',
    );
  }
  return true;
}
