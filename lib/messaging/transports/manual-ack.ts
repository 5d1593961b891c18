// Settles a RabbitMQ or JetStream message that the app acknowledges by hand. Its handlers, its exception
// filters and the library may all ask to settle it, and the broker must be told once, at the right time.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { Acknowledger, DeliveryContext, DeliveryOutcome } from '../message.js';

/** `requeue` and `retry` both bring the message back. Only `retry` tells the broker that its handling has failed. */
export type Settlement = 'ack' | 'dead-letter' | 'requeue' | 'retry';

/** A settlement that somebody has asked for, and that has not been sent yet. */
export interface SettleRequest {
  readonly settlement: Settlement;
  /** It settles earlier messages too, as with AMQP's `allUpTo`. */
  readonly coversOthers?: boolean;
  /** Sends it as it is, or another settlement in its place. */
  send(instead?: Settlement): void;
}

/** If the handlers of one message disagree, the settlement that is later in this list wins. */
const PRECEDENCE: Settlement[] = ['ack', 'dead-letter', 'requeue', 'retry'];

/** The outcomes after which the library settles the message. */
const SETTLEMENT_AFTER: Partial<Record<DeliveryOutcome, Settlement>> = {
  settled: 'ack',
  rejected: 'dead-letter',
  'again later': 'requeue',
};

/** A sender that was answered with a refusal or an error does not expect its request to run later. */
const ONCE_ANSWERED: Partial<Record<Settlement, Settlement>> = {
  requeue: 'ack',
  retry: 'dead-letter',
};

type AckState = Unsettled | { readonly stage: 'settled'; readonly settlement: Settlement };

interface Unsettled {
  readonly stage: 'unsettled';
  /** What the library will send, unless the app settles the message first. */
  readonly owed?: Settlement;
  /** Replaces an ack. One handler's ack must not drop a message that another has nacked, or has yet to handle. */
  readonly insteadOfAck?: Settlement;
  readonly finishedHandlers: number;
  readonly hasFailure?: boolean;
  /** The app has asked to settle, and that waits for another handler or for a commit. */
  readonly isDeferred?: boolean;
  /** The app has answered a timeout while the event was held. That was ignored, so nobody may settle it now. */
  readonly hasTimedOut?: boolean;
}

type AckEvent =
  | { readonly type: 'sent' | 'deferred'; readonly settlement: Settlement }
  | { readonly type: 'timed out'; readonly owes?: Settlement }
  | { readonly type: 'finished'; readonly outcome: DeliveryOutcome; readonly needsRun: boolean }
  /** No protected handler has the message any more. */
  | { readonly type: 'idle' };

/** One protected handler that has the message, from before its claim until it has finished. */
interface ActiveHandler {
  readonly delivery: DeliveryContext;
  /** Set once it has started. */
  run?: { readonly isInTransaction: () => boolean };
  /** How it has settled the message. That is not certain after a timeout, when it may have been a filter. */
  asked?: { readonly settlement: Settlement; readonly isCertain: boolean };
}

/** What is known once a protected handler has met the message. */
interface Handling {
  readonly delivery: DeliveryContext;
  /** Of the event, protected or not. */
  readonly handlerCount: number;
  readonly isAwaited: boolean;
}

/** Which of an event's handlers is running. It slows every promise, so it is used only if there are several. */
const runningHandler = new AsyncLocalStorage<ActiveHandler>();

/** One message, shared by all the handlers of its event. The library settles it if no handler does. */
export class ManualAck {
  /** Resolves once the settlement has been sent, which may be after a pause. */
  sending?: Promise<void>;
  private state: AckState = { stage: 'unsettled', finishedHandlers: 0 };
  private handling?: Handling;
  private readonly active = new Set<ActiveHandler>();

  constructor(private readonly send: (settlement: Settlement) => void) {}

  /** Nothing would bring the message back, as when an unprotected handler of the same event has acked it. */
  get isGone(): boolean {
    return this.state.stage === 'settled' && !comesAgain(this.state.settlement);
  }

  /** Adds a protected handler, which is one of `handlerCount` in all. */
  join(handlerCount: number, delivery: DeliveryContext, isAwaited = false): Acknowledger {
    const handler: ActiveHandler = { delivery };
    this.active.add(handler);
    this.handling = { delivery, handlerCount: Math.max(1, handlerCount), isAwaited };
    return {
      start: (isInTransaction) => void (handler.run = { isInTransaction }),
      around: handlerCount > 1 ? (handle) => runningHandler.run(handler, handle) : undefined,
      wasGivenBack: () => hasGivenBack(handler),
      finish: (outcome) => this.finish(handler, outcome),
    };
  }

  /** Every ack and nack comes through here, and is sent, deferred or ignored. */
  request(request: SettleRequest): void {
    const { settlement } = request;
    if (!this.handling) {
      this.apply({ type: 'sent', settlement });
      return request.send();
    }
    const { delivery, handlerCount, isAwaited } = this.handling;
    const active = [...this.active];
    for (const handler of active) {
      const isAsking = handlerCount === 1 || handler === runningHandler.getStore();
      if (isAsking) noteAsked(handler, settlement);
    }
    // Settling a message twice closes an AMQP channel.
    if (this.state.stage === 'settled') return;
    // The app's answer to a timeout must not drop an event that only the library has kept waiting.
    if (!isAwaited && active.some(hasTimedOutWaiting)) {
      // Among several handlers, this may instead be another's own answer, so the event must come again.
      return this.apply({ type: 'timed out', owes: handlerCount > 1 ? 'requeue' : undefined });
    }
    if (active.some((handler) => wouldLoseWork(handler, settlement))) {
      return this.apply({ type: 'deferred', settlement });
    }
    const sent = settlement === 'ack' ? (this.state.insteadOfAck ?? 'ack') : settlement;
    this.apply({ type: 'sent', settlement: sent });
    this.sending = sendPaced(request, sent, delivery);
  }

  /** The last handler to finish sends what is owed. */
  private finish(handler: ActiveHandler, outcome: DeliveryOutcome): void {
    const { handlerCount, isAwaited } = this.handling as Handling;
    this.active.delete(handler);
    const needsRun = outcome === 'again later' && !handler.run && !isAwaited;
    this.apply({ type: 'finished', outcome, needsRun });
    if (this.active.size > 0 || this.state.stage === 'settled') return;

    const { owed, isDeferred, hasFailure, finishedHandlers } = this.state;
    if (!owed && !hasFailure) return;
    this.apply({ type: 'idle' });
    if (isDeferred || (owed && finishedHandlers >= handlerCount)) return this.sendOwed();
    // An exception filter may yet settle it, or a handler that is unprotected or still in a guard.
    const { retryQueue, settings } = handler.delivery;
    void retryQueue.sleepUnlessShutDown(settings.lease, { holdProcess: false }).then((elapsed) => {
      if (elapsed && this.active.size === 0) this.sendOwed();
    });
  }

  private sendOwed(): void {
    if (this.state.stage === 'settled' || !this.state.owed) return;
    const { owed } = this.state;
    const settlement = this.handling?.isAwaited ? (ONCE_ANSWERED[owed] ?? owed) : owed;
    this.request({ settlement, send: () => this.send(settlement) });
  }

  private apply(event: AckEvent): void {
    this.state = nextState(this.state, event);
  }
}

function nextState(state: AckState, event: AckEvent): AckState {
  if (event.type === 'sent') return { stage: 'settled', settlement: event.settlement };
  if (state.stage === 'settled') return state;
  switch (event.type) {
    case 'deferred': {
      const { settlement } = event;
      const insteadOfAck = state.insteadOfAck ?? (settlement === 'ack' ? undefined : settlement);
      return owe({ ...state, isDeferred: true, insteadOfAck }, settlement);
    }
    case 'timed out':
      return owe({ ...state, hasTimedOut: true }, event.owes);
    case 'finished': {
      const { outcome, needsRun } = event;
      const next: Unsettled = {
        ...state,
        // With no key, the handler is only about to run.
        finishedHandlers: state.finishedHandlers + (outcome === 'no key' ? 0 : 1),
        insteadOfAck: needsRun ? 'requeue' : state.insteadOfAck,
      };
      if (outcome === 'not committed' && state.isDeferred) return owe(next, 'retry');
      if (outcome === 'failed' || outcome === 'not committed') return { ...next, hasFailure: true };
      return owe(next, outcome === 'ran' && state.hasTimedOut ? 'ack' : SETTLEMENT_AFTER[outcome]);
    }
    case 'idle':
      // A handler that acknowledges and then throws has chosen to drop its message.
      return state.hasFailure && !state.isDeferred ? owe(state, 'retry') : state;
  }
}

function owe(state: Unsettled, settlement: Settlement | undefined): Unsettled {
  if (!settlement) return state;
  const wins = PRECEDENCE.indexOf(settlement) >= PRECEDENCE.indexOf(state.owed ?? 'ack');
  return wins ? { ...state, owed: settlement } : state;
}

function comesAgain(settlement: Settlement): boolean {
  return settlement === 'requeue' || settlement === 'retry';
}

function hasTimedOutWaiting({ delivery, run }: ActiveHandler): boolean {
  return delivery.caller.hasStoppedWaiting && !run;
}

/** Whether the broker would forget a message whose handler has not started, or whose commit may yet fail. */
function wouldLoseWork({ run }: ActiveHandler, settlement: Settlement): boolean {
  return run ? settlement === 'ack' && run.isInTransaction() : !comesAgain(settlement);
}

/** A handler's first request counts. After a timeout a filter asks too, so then the last one counts. */
function noteAsked(handler: ActiveHandler, settlement: Settlement): void {
  const { hasStoppedWaiting, passesOnlyPayload } = handler.delivery.caller;
  const mustBeFilter = hasStoppedWaiting && passesOnlyPayload;
  if (!handler.run || handler.asked?.isCertain || mustBeFilter) return;
  handler.asked = { settlement, isCertain: !hasStoppedWaiting };
}

/** In doubt, running again is better than losing the work. */
function hasGivenBack({ asked, delivery }: ActiveHandler): boolean {
  if (!asked || asked.settlement === 'ack') return false;
  if (!asked.isCertain) {
    delivery.warn(
      'returned after a timeout with its message nacked, perhaps by an exception filter, so it runs again. ' +
        'Have the handler ack the message itself when it succeeds.',
    );
  }
  return true;
}

/**
 * The broker redelivers at once, so a requeue without a pause would be a hot loop. In a shutdown the message would
 * come straight back and use up its deliveries, so it is left for the closing connection to give back.
 */
export async function sendPaced(
  request: SettleRequest,
  settlement: Settlement,
  { retryQueue, settings }: DeliveryContext,
): Promise<void> {
  const needsPause = comesAgain(settlement) && !request.coversOthers;
  if (needsPause && !(await retryQueue.sleepUnlessShutDown(settings.retryAfter))) return;
  try {
    request.send(settlement === request.settlement ? undefined : settlement);
  } catch {
    // The connection has closed, so the broker redelivers. If the handler threw now, it would run again.
  }
}
