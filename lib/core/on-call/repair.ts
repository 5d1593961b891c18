import { pauses } from '../engine/backoff.js';
import type { Call } from '../engine/call.js';
import { claimFor } from '../engine/engine.js';
import { HoldBack, MAX_HOLD_BACK } from '../engine/hold-back.js';
import type { KeptRecord } from '../engine/record.js';
import { below } from '../engine/step-call.js';
import type { Claim, StoreEntry } from '../engine/store.js';
import type { StoreGateway } from '../engine/store-gateway.js';
import { misuse } from '../errors.js';
import type { ForgetOptions } from '../options/on-call.options.js';
import type { StepIndex } from './step-index.js';

const WAIT = { retries: Infinity, interval: 25, multiplier: 2, maxInterval: 500 };

/** Acts on a key that it holds, and says whether that ended the claim. */
type Act = (held: Call, claim: Claim) => Promise<boolean>;

/**
 * Changes keys by hand. An abandoned key is first taken over, just as a retry would take it, so of
 * the two only one gets to act.
 */
export class Repair {
  private readonly holdBack: HoldBack;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly index: StepIndex,
  ) {
    this.holdBack = new HoldBack(gateway.health);
  }

  async resolve(call: Call, record: KeptRecord): Promise<boolean> {
    const { gateway } = this;
    if (gateway.fit(call, record).kind === 'done') {
      throw misuse(
        `The result given to resolve() has ${record.body.length} bytes, which is more than maxResponseSize or the store allows.`,
      );
    }
    const entry = await this.readAtRest(call);
    if (entry) {
      return this.takeOver(call, entry, (held, claim) => gateway.complete(held, claim, record));
    }
    // A store completes an absent key for any claim, and refuses once a retry has taken it.
    const absent = { ...call, fingerprint: '' };
    return gateway.complete(absent, claimFor(absent), { ...record, anyRequest: true });
  }

  async forget(call: Call, { ifState, keepSteps = false }: ForgetOptions): Promise<boolean> {
    const { gateway, index } = this;
    // Steps go first: if that fails, the key still blocks a rerun that would skip them.
    const clearSteps = (): Promise<boolean> =>
      keepSteps ? this.clearAbandonedSteps(call) : index.clear(call);

    switch (ifState) {
      case undefined: {
        const hadSteps = await clearSteps();
        return (await gateway.delete(call)) || hadSteps;
      }
      case 'abandoned': {
        // A dead attempt's step can keep its lease for longer than the attempt does.
        const entry = await this.readAtRest(call, async () =>
          (await index.stepsOf(call)).some(({ state }) => state === 'running'),
        );
        return this.takeOver(call, entry, async (held, claim) => {
          await clearSteps();
          return gateway.deleteHeld(held, claim);
        });
      }
      case 'completed': {
        const remove = gateway.deleterIf(call, ifState);
        if ((await gateway.get(call))?.state !== ifState) return false;
        await clearSteps();
        return remove();
      }
      case 'running': {
        // Here the key goes first, since its work may end at any moment, and then needs its steps.
        const isRemoved = await gateway.deleterIf(call, ifState)();
        if (isRemoved) await clearSteps();
        return isRemoved;
      }
    }
  }

  /** Under `onAbandoned: 'reject'`, such a step would refuse every rerun. */
  private async clearAbandonedSteps(parent: Call): Promise<boolean> {
    const { gateway } = this;
    let hasCleared = false;
    for (const { name, state } of await this.index.stepsOf(parent)) {
      if (state !== 'abandoned') continue;
      const step = below(parent, 'step', name);
      const remove: Act = (held, claim) => gateway.deleteHeld(held, claim);
      if (await this.takeOver(step, await gateway.get(step), remove)) hasCleared = true;
    }
    return hasCleared;
  }

  /** Reads a key, and waits while it looks abandoned but its attempt may be alive. If that lasts, it is running. */
  private async readAtRest(
    call: Call,
    isAlive?: () => Promise<boolean>,
  ): Promise<StoreEntry | undefined> {
    const backoff = pauses({ ...WAIT, maxTotal: Math.max(call.policy.lease, MAX_HOLD_BACK) });
    for (;;) {
      const entry = await this.gateway.get(call);
      if (entry?.state !== 'abandoned') return entry;
      if (!this.holdBack.covers(call.storeKey) && !(await isAlive?.())) return entry;
      const pause = backoff.next().value;
      if (pause === undefined || !(await this.gateway.pauses.take(pause))) {
        return { ...entry, state: 'running' };
      }
    }
  }

  /** False unless the key is still abandoned. If `act` fails, the key is abandoned again. */
  private async takeOver(call: Call, entry: StoreEntry | undefined, act: Act): Promise<boolean> {
    if (entry?.state !== 'abandoned') return false;
    const { gateway } = this;
    // The handler's own ttl is not known here, and may be longer than the module's.
    const ttl = Math.max(call.policy.ttl, Math.ceil((await gateway.timeLeft(call)) ?? 0));
    const held = { ...call, fingerprint: entry.fingerprint };
    const claim = { ...claimFor(held), ttl, mayTakeOver: true };
    const found = await gateway.claim(held, claim, 'running');
    if (found.state !== 'acquired') return false;

    let isEnded = false;
    try {
      return (isEnded = found.takeover && (await act(held, claim)));
    } finally {
      if (!isEnded) {
        await gateway.release(held, claim).catch(() => gateway.strays.add(held, claim));
      }
    }
  }
}
