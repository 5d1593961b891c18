import { AsyncLocalStorage } from 'node:async_hooks';
import type { Custody, DeliveryOutcome, Terms } from '../message.js';

/** Both of the last two bring the message back. Only `retry` says that its handling has failed. */
export type Settlement = 'ack' | 'dead-letter' | 'requeue' | 'retry';

/** A settlement that somebody has asked for, and that has not been sent yet. */
export interface Request {
  readonly settlement: Settlement;
  /** It settles earlier messages too. */
  readonly coversOthers?: boolean;
  /** Sends it as it is, or another settlement in its place. */
  send(instead?: Settlement): void;
}

/** Of what the handlers of one message ask for, a later one in this list outranks an earlier one. */
const RANKS: Settlement[] = ['ack', 'dead-letter', 'requeue', 'retry'];

const SETTLEMENT_OF: Partial<Record<DeliveryOutcome, Settlement>> = {
  settled: 'ack',
  never: 'dead-letter',
  'again later': 'requeue',
};

/** A sender that was answered with a refusal or an error does not expect its request to run later. */
const ONCE_ANSWERED: Partial<Record<Settlement, Settlement>> = {
  requeue: 'ack',
  retry: 'dead-letter',
};

/** One protected handler's part in a message, from before its claim until it has finished. */
interface Part {
  readonly terms: Terms;
  /** Set once the handler has started. */
  run?: { readonly isInTransaction: () => boolean };
  /** How the handler has settled the message. It is not certain after a timeout, when a filter may have. */
  verdict?: { readonly settlement: Settlement; readonly isCertain: boolean };
}

/** Which of an event's handlers is running. It slows every promise, so it is used only if there are several. */
const running = new AsyncLocalStorage<Part>();

/** One message, shared by all the handlers of its event. The library settles it if no handler does. */
export class ManualAck {
  /** Resolves once the settlement has left, which may be after a pause. */
  sending?: Promise<void>;
  /** Undefined until a protected handler meets the message. */
  private terms?: Terms;
  private readonly parts = new Set<Part>();
  private handlers = 0;
  private finished = 0;
  private isAwaited = false;
  private someoneFailed = false;
  /** A handler's settlement waits for the others, or for a commit. */
  private isHeldBack = false;
  private hasTimedOutWaiting = false;
  /** One handler's ack must not overrule what another has asked for, or has yet to handle. */
  private insteadOfAck?: Settlement;
  private settled?: Settlement;
  private owed?: Settlement;

  constructor(private readonly send: (settlement: Settlement) => void) {}

  /** As when an unprotected handler of the same event was quicker. Nothing would then bring it back. */
  get isGone(): boolean {
    return this.settled !== undefined && !comesAgain(this.settled);
  }

  enter(handlers: number, terms: Terms, isAwaited = false): Custody {
    const part: Part = { terms };
    this.parts.add(part);
    this.terms = terms;
    this.handlers = Math.max(1, handlers);
    this.isAwaited = isAwaited;
    return {
      start: (isInTransaction) => void (part.run = { isInTransaction }),
      around: handlers > 1 ? (handle) => running.run(part, handle) : undefined,
      wasGivenBack: () => hasGivenBack(part),
      finish: (outcome) => this.finish(part, outcome),
    };
  }

  /** Whatever settles the message must go through here. */
  request(request: Request): void {
    const { settlement } = request;
    if (!this.terms) {
      this.settled = settlement;
      return request.send();
    }
    const parts = [...this.parts];
    for (const part of parts) {
      if (this.handlers === 1 || part === running.getStore()) noteVerdict(part, settlement);
    }
    // Settling a message twice closes an AMQP channel.
    if (this.settled) return;
    // The app's answer to a timeout must not drop an event that only the library has kept waiting.
    if (!this.isAwaited && parts.some((part) => part.terms.caller.hasStoppedWaiting && !part.run)) {
      this.hasTimedOutWaiting = true;
      // Among several handlers, it may be another's answer.
      return this.owe(this.handlers > 1 ? 'requeue' : undefined);
    }
    // It would drop work that has not started, or whose commit may fail.
    const isTooSoon = ({ run }: Part): boolean =>
      run ? settlement === 'ack' && run.isInTransaction() : !comesAgain(settlement);
    if (parts.some(isTooSoon)) {
      this.isHeldBack = true;
      if (settlement !== 'ack') this.insteadOfAck ??= settlement;
      return this.owe(settlement);
    }
    this.settled = (settlement === 'ack' && this.insteadOfAck) || settlement;
    this.sending = sendPaced(request, this.settled, this.terms);
  }

  /** The last handler to finish settles the message, if that is owed and no handler has done it. */
  private finish(part: Part, outcome: DeliveryOutcome): void {
    this.parts.delete(part);
    if (outcome !== 'no key') this.finished++;
    if (outcome === 'again later' && !part.run && !this.isAwaited) this.insteadOfAck = 'requeue';
    if (outcome === 'not committed' && this.isHeldBack) this.owe('retry');
    else if (outcome === 'failed' || outcome === 'not committed') this.someoneFailed = true;
    else if (outcome === 'ran' && this.hasTimedOutWaiting) this.owe('ack');
    else this.owe(SETTLEMENT_OF[outcome]);
    if (this.parts.size > 0 || this.settled) return;

    const isOnlyFailure = this.owed === undefined;
    // A handler that acknowledges and then throws has chosen to drop its message.
    if (this.someoneFailed && !this.isHeldBack) this.owe('retry');
    if (this.owed === undefined) return;
    if (this.isHeldBack || (!isOnlyFailure && this.finished >= this.handlers)) return this.settle();
    // An exception filter may yet settle it, or a handler that is unprotected or still in a guard.
    const { holds, policy } = part.terms;
    void holds.delay(policy.lease, { holdProcess: false }).then((elapsed) => {
      if (elapsed && this.parts.size === 0) this.settle();
    });
  }

  private settle(): void {
    const owed = this.owed as Settlement;
    const settlement = (this.isAwaited && ONCE_ANSWERED[owed]) || owed;
    this.request({ settlement, send: () => this.send(settlement) });
  }

  private owe(settlement: Settlement | undefined): void {
    if (settlement && RANKS.indexOf(settlement) >= RANKS.indexOf(this.owed ?? 'ack')) {
      this.owed = settlement;
    }
  }
}

/**
 * The broker redelivers at once, so a requeue without a pause would be a hot loop. In a shutdown the message would
 * come straight back and use up its deliveries, so it is left for the closing connection to give back.
 */
export async function sendPaced(
  request: Request,
  settlement: Settlement,
  { holds, policy }: Terms,
): Promise<void> {
  const needsPause = comesAgain(settlement) && !request.coversOthers;
  if (needsPause && !(await holds.delay(policy.retryAfter))) return;
  try {
    request.send(settlement === request.settlement ? undefined : settlement);
  } catch {
    // The connection has closed, so the broker redelivers. If the handler threw now, it would run again.
  }
}

function comesAgain(settlement: Settlement | undefined): boolean {
  return settlement === 'requeue' || settlement === 'retry';
}

/** After a timeout a filter settles too, so the last word counts. In doubt, running again is better than losing the work. */
function noteVerdict(part: Part, settlement: Settlement): void {
  const { hasStoppedWaiting, passesOnlyPayload } = part.terms.caller;
  if (!part.run || part.verdict?.isCertain || (hasStoppedWaiting && passesOnlyPayload)) return;
  part.verdict = { settlement, isCertain: !hasStoppedWaiting };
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
