import { backoffDelays } from '../time.js';
import type { Call } from '../engine/call.js';
import { codeOf, isRefusal, refuse } from '../errors.js';
import { idDigest, subKeyOf } from '../identity/store-key.js';
import type { HandlerRules } from '../identity/selectors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import type { Runtime } from '../runtime.js';
import { Copies } from './copies.js';
import { reportUnprotected } from './message-key.js';
import type { CallerState, Custody, Message, Redelivery } from './message.js';
import {
  tryDelivery,
  type Delivery,
  type DeliveryResult,
  type NoKey,
  type Setback,
  type Try,
} from './try.js';

/** The pauses of a held message grow to this many times `retryAfter`. */
const MAX_BACKOFF = 8;

/** What the library waits out itself, before it gives a message back. */
const HELD_THROUGH: Record<Redelivery, readonly Setback[]> = {
  free: [],
  counted: ['outage', 'in use', 'lookup'],
  never: ['outage', 'in use', 'lookup', 'interrupted'],
};

/** Runs the handler once per key. The message ends settled, given back for later, or rejected. */
export function deliver(
  runtime: Runtime,
  rules: HandlerRules,
  message: Message,
  delivery: Delivery,
  caller: CallerState = { hasStoppedWaiting: false },
): Promise<DeliveryResult | NoKey> {
  return runtime.retryQueue.track(new Courier(runtime, rules, message, delivery, caller).run());
}

/** Takes one message to one handler, through as many tries as that needs. */
class Courier {
  private readonly custody: Custody;
  private last!: Try;
  private hasWaited = false;
  /** Its key was used for an event with another fingerprint. */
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
    const terms = {
      policy: rules.settings,
      holds: runtime.retryQueue,
      caller,
      hasWaited: () => this.hasWaited,
      warn: (text: string) => rules.log.warnOnce(`${rules.name} ${text}`),
    };
    this.custody = message.takeCustody?.(terms) ?? {};
  }

  async run(): Promise<DeliveryResult | NoKey> {
    await this.tryAndHold();
    // An event is never refused into nothing: a possible duplicate is better than a certain loss.
    if (!this.message.isAwaited && !this.caller.isReplayOnly) await this.rescue();
    this.copies?.leave();

    const { ending, pendingCommit } = this.last;
    const finish = (hasCommitted = true): void =>
      this.custody.finish?.(hasCommitted ? ending.outcome : 'not committed');
    if (pendingCommit) void pendingCommit.then(finish);
    else finish();
    reportRejection(this.runtime, this.rules, this.message, this.last);
    return ending;
  }

  private async tryAndHold(): Promise<void> {
    const { runtime, rules, message } = this;
    const { retryQueue: holds } = runtime;
    await this.tryProtected();
    if (!this.shouldHold) return;
    this.hasWaited = true;
    reportFailedLookup(runtime, rules, message, this.last);

    const interval = rules.settings.retryAfter;
    const maxInterval = interval * MAX_BACKOFF;
    const backoff = backoffDelays({ retries: Infinity, interval, multiplier: 2, maxInterval });
    await holds.hold(message.redelivery === 'never', async (isOver) => {
      const { setback, call } = this.last;
      const isDue = await (setback === 'outage' && call
        ? holds.isStoreBack(call)
        : holds.pause(backoff.next().value ?? maxInterval));
      if ((isDue || isOver()) && this.isWanted) await this.tryProtected();
      return this.shouldHold;
    });
  }

  /** Handles an event after all, if nobody would keep it. */
  private async rescue(): Promise<void> {
    const { message, rules } = this;
    const { refusal } = this.last;
    if (refusal && !(await message.keepsRejected?.())) {
      if (refusal === 'unidentified') return this.runUnprotected();
      const line = `${rules.name} took a message for other work, since its key was used with another fingerprint.`;
      rules.log.error(line, line);
      this.isOtherWork = true;
      await this.tryAndHold();
    }
    // The caller would start the handler, but has timed out.
    if (this.last.ending.outcome === 'no key' && this.caller.hasStoppedWaiting)
      return this.runUnprotected();
    if (message.redelivery !== 'never' || !this.last.setback) return;

    // A copy that runs here may yet fail. A limit is no time to wait for one that has its claim.
    const { copies } = this;
    while (copies?.running && (this.last.setback === 'outage' || this.runtime.retryQueue.isEnded)) {
      await copies.running;
      if (copies.state !== 'done') await this.tryProtected();
      if (!this.last.setback) return;
    }
    if (copies?.state === 'done') {
      this.last = { ending: { outcome: 'settled', emitted: [undefined] } };
    } else if (copies?.state !== 'taken') await this.runUnprotected();
  }

  private tryProtected(): Promise<void> {
    const call = (): MaybeAsync<Call | undefined> =>
      andThen(this.delivery.call(), (made) => made && this.unlessDone(this.adapt(made)));
    return this.tryOnce({ ...this.delivery, call });
  }

  private runUnprotected(): Promise<void> {
    const { ending, call } = this.last;
    if ('error' in ending) reportUnprotected(this.rules, causeOf(ending.error));
    // It keeps its key, so that a provider can still tell a duplicate by a derived one.
    const storeless = call && { ...call, policy: { ...call.policy, enabled: false } };
    return this.tryOnce({ ...this.delivery, call: () => storeless, mustRun: true });
  }

  private async tryOnce(delivery: Delivery): Promise<void> {
    // At once if it must run, so that no other copy decides to run meanwhile.
    let endRun = delivery.mustRun ? this.copies?.startRun(false) : undefined;
    const handle: Delivery['handle'] = (...given) => {
      endRun ??= this.copies?.startRun(true);
      return delivery.handle(...given);
    };
    this.last = await tryDelivery(this.runtime, this.rules, { ...delivery, handle }, this.custody);

    const { ending, pendingCommit = Promise.resolve(true) } = this.last;
    if (endRun && ending.outcome === 'ran') void pendingCommit.then(endRun);
    else endRun?.(false);
    if ('error' in ending && codeOf(ending.error) === 'IDEMPOTENCY_KEY_IN_USE') this.noteKeyInUse();
  }

  private noteKeyInUse(): void {
    this.copies?.noteTaken();
    this.custody.noteKeyInUse?.();
  }

  private adapt(made: Call): Call {
    const isLastCopy = this.message.redelivery === 'never';
    if (isLastCopy) this.copies ??= Copies.join(this.runtime, made);
    const call = { ...made, isLastCopy, pause: (time: number) => this.waitForKey(time) };
    if (!this.isOtherWork) return call;
    const content = idDigest(String([made.fingerprint, made.context?.digests]));
    return { ...call, storeKey: subKeyOf(made.storeKey, 'for', content), formerKeys: undefined };
  }

  private unlessDone(call: Call): MaybeAsync<Call> {
    const run = this.copies?.unprotectedRun;
    return (
      run?.then((isDone) => (isDone ? Promise.reject(refuse.resultUnavailable()) : call)) ?? call
    );
  }

  private async waitForKey(milliseconds: number): Promise<boolean> {
    this.hasWaited = true;
    this.noteKeyInUse();
    return (await this.runtime.retryQueue.pause(milliseconds)) && this.isWanted;
  }

  /** A sender that has been answered with a timeout does not expect its request to run later. */
  private get isWanted(): boolean {
    return !(this.caller.hasStoppedWaiting && this.message.isAwaited);
  }

  private get shouldHold(): boolean {
    const { setback } = this.last;
    return (
      setback !== undefined &&
      HELD_THROUGH[this.message.redelivery].includes(setback) &&
      this.isWanted
    );
  }
}

/** Nothing else would say why this message waits. */
function reportFailedLookup(
  { log }: Runtime,
  { name }: HandlerRules,
  message: Message,
  { ending, setback }: Try,
): void {
  if (!('error' in ending) || setback !== 'lookup') return;
  log.error(`hold ${name}`, `${name} is holding ${inWords(message)}. ${causeOf(ending.error)}`);
}

/** A message that is lost gets a line of its own too, which may be the only trace of it. */
function reportRejection(
  { hub, log }: Runtime,
  { name, origin }: HandlerRules,
  message: Message,
  { ending, call }: Try,
): void {
  if (!('error' in ending)) return;
  const { outcome, error } = ending;
  const isDropped = outcome === 'again later' && message.redelivery === 'never';
  if (outcome !== 'never' && !isDropped) {
    if (message.repliesWithRefusal?.(outcome) ?? message.isAwaited)
      hub.refused(error, origin, call);
    return;
  }
  if (message.isAwaited && isRefusal(error)) return hub.refused(error, origin, call);
  hub.rejected(error, origin, call);
  if (message.isAwaited) return;
  const fate = isDropped
    ? `dropped ${inWords(message)} that it could hold no longer`
    : `rejected ${inWords(message)}`;
  log.loss(`${name} ${fate}. ${codeOf(error)}: ${causeOf(error)}`);
}

function inWords({ place }: Message): string {
  return place ? `a message (${place})` : 'a message';
}

function causeOf(error: unknown): string {
  return error instanceof Error ? error.message : 'An option threw.';
}
