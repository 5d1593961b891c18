import type { Call } from '../engine/call.js';
import { codeOf, isRefusal, refuse } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import { idDigest, subKeyOf } from '../identity/store-key.js';
import type { Runtime } from '../runtime.js';
import { backoffDelays } from '../time.js';
import { Copies } from './copies.js';
import { reportUnprotected } from './message-key.js';
import type { Acknowledger, CallerState, DeliveryOutcome, Message, Redelivery } from './message.js';
import {
  tryDelivery,
  type Delivery,
  type DeliveryResult,
  type NoKey,
  type RetryReason,
  type TryReport,
} from './try.js';

const NOWHERE_TO_REJECT =
  " Check the handler's options and the sender. The message was not rejected, since its queue would have lost it." +
  ' To have such messages kept, give the queue a dead-letter exchange or a redrive policy.';

/** The pauses of a held message grow to this many times `retryAfter`. */
const MAX_BACKOFF = 8;

/** The more it costs to give a message back, the more reasons there are to hold it instead. */
const REASONS_TO_HOLD: Record<Redelivery, readonly RetryReason[]> = {
  free: [],
  counted: ['store down', 'key in use', 'lookup failed'],
  never: ['store down', 'key in use', 'lookup failed', 'interrupted'],
};

/** Runs the handler once per key. The message ends settled, given back for later, or rejected. */
export function deliver(
  runtime: Runtime,
  rules: HandlerRules,
  message: Message,
  delivery: Delivery,
  caller: CallerState = { hasStoppedWaiting: false },
): Promise<DeliveryResult | NoKey> {
  const runner = new DeliveryRunner(runtime, rules, message, delivery, caller);
  return runtime.retryQueue.track(runner.run());
}

/** Takes one message to one handler, through as many tries as that needs. */
class DeliveryRunner {
  private readonly acknowledger: Acknowledger;
  private lastTry!: TryReport;
  private hasWaited = false;
  /** Its key was used for an event with another fingerprint, so it gets a store key of its own. */
  private isOtherWork = false;
  /** Only for an event that nothing redelivers, once it has a key. */
  private copies?: Copies;

  constructor(
    private readonly runtime: Runtime,
    private readonly rules: HandlerRules,
    private readonly message: Message,
    private readonly delivery: Delivery,
    private readonly caller: CallerState,
  ) {
    this.acknowledger =
      message.createAcknowledger?.({
        settings: rules.settings,
        retryQueue: runtime.retryQueue,
        caller,
        hasWaited: () => this.hasWaited,
        warn: (text) => rules.log.warnOnce(`${rules.name} ${text}`),
      }) ?? {};
  }

  async run(): Promise<DeliveryResult | NoKey> {
    await this.tryProtected();
    if (this.shouldHold) await this.holdAndRetry();
    if (!this.message.isAwaited && !this.caller.isReplayOnly) await this.rescueEvent();
    this.copies?.leave();
    this.settle();
    return this.lastTry.result;
  }

  // 1. Try.

  private tryProtected(): Promise<void> {
    return this.tryOnce(() => this.buildCall(), { isProtected: true });
  }

  private async buildCall(): Promise<Call | undefined> {
    const built = await this.delivery.call();
    if (!built) return undefined;
    const isLastCopy = this.message.redelivery === 'never';
    if (isLastCopy) this.copies ??= Copies.join(this.runtime, built);
    if (await this.copies?.wasDoneUnprotected()) throw refuse.resultUnavailable();

    const call = { ...built, isLastCopy, pause: (time: number) => this.waitForKey(time) };
    if (!this.isOtherWork) return call;
    const content = idDigest(String([built.fingerprint, built.context?.digests()]));
    return { ...call, storeKey: subKeyOf(built.storeKey, 'for', content), formerKeys: undefined };
  }

  private async tryOnce(call: Delivery['call'], run: { isProtected: boolean }): Promise<void> {
    // The other copies learn of a protected run when its handler starts, and of an unprotected one at once.
    const mustRun = !run.isProtected;
    let endRun = mustRun ? this.copies?.startRun(run) : undefined;
    const handle: Delivery['handle'] = (...given) => {
      endRun ??= this.copies?.startRun(run);
      return this.delivery.handle(...given);
    };
    const delivery = { ...this.delivery, call, handle, mustRun };
    this.lastTry = await tryDelivery(this.runtime, this.rules, delivery, this.acknowledger);

    const { result, pendingCommit = Promise.resolve(true) } = this.lastTry;
    if (endRun && result.outcome === 'ran') void pendingCommit.then(endRun);
    else endRun?.(false);
    if ('error' in result && codeOf(result.error) === 'IDEMPOTENCY_KEY_IN_USE') this.noteKeyInUse();
  }

  /** The engine's pause under `onConflict: 'wait'`. Resolves to false if it must stop waiting. */
  private async waitForKey(milliseconds: number): Promise<boolean> {
    this.hasWaited = true;
    this.noteKeyInUse();
    return (await this.runtime.retryQueue.sleep(milliseconds)) && this.isWanted;
  }

  private noteKeyInUse(): void {
    this.copies?.noteKeyInUse();
    this.acknowledger.noteKeyInUse?.();
  }

  // 2. Hold, and try again.

  private get shouldHold(): boolean {
    const { retryReason } = this.lastTry;
    if (!retryReason) return false;
    return REASONS_TO_HOLD[this.message.redelivery].includes(retryReason) && this.isWanted;
  }

  /** A sender that has been answered with a timeout does not expect its request to run later. */
  private get isWanted(): boolean {
    return !(this.caller.hasStoppedWaiting && this.message.isAwaited);
  }

  private async holdAndRetry(): Promise<void> {
    const { retryQueue } = this.runtime;
    this.hasWaited = true;
    this.reportFailedLookup();

    const interval = this.rules.settings.retryAfter;
    const maxInterval = interval * MAX_BACKOFF;
    const backoff = backoffDelays({ retries: Infinity, interval, multiplier: 2, maxInterval });
    await retryQueue.hold(this.message.redelivery === 'never', async (isTimeUp) => {
      const { retryReason, call } = this.lastTry;
      const isDue = await (retryReason === 'store down' && call
        ? retryQueue.probeStore(call)
        : retryQueue.sleep(backoff.next().value ?? maxInterval));
      // At a limit or a shutdown, the message gets a last try.
      if ((isDue || isTimeUp()) && this.isWanted) await this.tryProtected();
      return this.shouldHold;
    });
  }

  /** Nothing else would say why this message waits. */
  private reportFailedLookup(): void {
    const { result, retryReason } = this.lastTry;
    if (!('error' in result) || retryReason !== 'lookup failed') return;
    const { name } = this.rules;
    const line = `${name} is holding ${nameMessage(this.message)}. ${explain(result.error)} (The message waits in memory and is tried again, for up to maxHoldTime.)`;
    this.runtime.log.error(`hold ${name}`, line);
  }

  // 3. Rescue an event that nobody would keep. A possible duplicate is better than a certain loss.

  private async rescueEvent(): Promise<void> {
    const { message, rules } = this;
    const { keyFault } = this.lastTry;
    if (keyFault && !(await message.keepsRejected?.())) {
      if (keyFault === 'unusable') return this.runUnprotected(NOWHERE_TO_REJECT);
      const line =
        `${rules.name} ran a message as new work, because its key had been used with other content. ` +
        'Have the sender use a new key for each event, or leave out of fingerprint what changes between copies.';
      rules.log.error(line, line);
      this.isOtherWork = true;
      await this.tryProtected();
      if (this.shouldHold) await this.holdAndRetry();
    }

    const { result, retryReason } = this.lastTry;
    // With no key, the caller would start the handler, but it has timed out.
    if (result.outcome === 'no key' && this.caller.hasStoppedWaiting) return this.runUnprotected();
    if (retryReason && message.redelivery === 'never') await this.takeLastResort();
  }

  /** For an event that can be held no longer, and that nothing redelivers. */
  private async takeLastResort(): Promise<void> {
    const { copies } = this;
    if (!copies) return this.runUnprotected();
    while (this.lastTry.retryReason) {
      // At a limit, waiting for a copy that has its claim would only be more holding.
      const mayWait =
        this.lastTry.retryReason === 'store down' || this.runtime.retryQueue.isStopped;
      switch (copies.chooseLastResort(mayWait)) {
        case 'wait':
          await copies.runEnded;
          if (!copies.isDone) await this.tryProtected();
          break;
        case 'skip':
          this.lastTry = { result: { outcome: 'settled', emitted: [undefined] } };
          return;
        case 'drop':
          return;
        case 'run unprotected':
          return this.runUnprotected();
      }
    }
  }

  private runUnprotected(advice = ''): Promise<void> {
    const { result, call } = this.lastTry;
    if ('error' in result) reportUnprotected(this.rules, explain(result.error) + advice);
    // It keeps its key, so that a provider can still tell a duplicate by a derived one.
    const storeless = call && { ...call, policy: { ...call.policy, enabled: false } };
    return this.tryOnce(() => storeless, { isProtected: false });
  }

  // 4. Settle with the broker.

  private settle(): void {
    const { result, pendingCommit } = this.lastTry;
    const finish = (hasCommitted: boolean): void =>
      this.acknowledger.finish?.(hasCommitted ? result.outcome : 'not committed');
    if (pendingCommit) void pendingCommit.then(finish);
    else finish(true);
    if ('error' in result) this.reportError(result.outcome, result.error);
  }

  /** An event that is lost also gets a log line, which may be the only trace of it. */
  private reportError(outcome: DeliveryOutcome, error: unknown): void {
    const { message } = this;
    const { hub, log } = this.runtime;
    const { name, origin } = this.rules;
    const { call } = this.lastTry;
    const isDropped = outcome === 'again later' && message.redelivery === 'never';
    if (outcome !== 'rejected' && !isDropped) {
      const isReplied = message.repliesWithRefusal?.(outcome) ?? message.isAwaited;
      if (isReplied) hub.refused(error, origin, call);
      return;
    }
    if (message.isAwaited && isRefusal(error)) return hub.refused(error, origin, call);
    hub.rejected(error, origin, call);
    if (message.isAwaited) return;
    const action = isDropped
      ? `dropped ${nameMessage(message)} that could wait no longer, and that nothing redelivers. Send it again unless inspect() shows its key as completed`
      : `rejected ${nameMessage(message)}`;
    log.loss(`${name} ${action}. ${codeOf(error)}: ${explain(error)}`);
  }
}

function nameMessage({ place }: Message): string {
  return place ? `a message (${place})` : 'a message';
}

function explain(error: unknown): string {
  return error instanceof Error ? error.message : 'An option threw.';
}
