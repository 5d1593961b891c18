import { backoffDelays, untilLapse } from '../time.js';
import type { Call } from '../engine/call.js';
import { claimFor } from '../engine/engine.js';
import { HoldBack, MAX_HOLD_BACK } from '../engine/hold-back.js';
import type { KeptRecord } from '../engine/record.js';
import { below } from '../engine/step-call.js';
import type { Claim, StoreEntry } from '../engine/store.js';
import type { StoreGateway } from '../engine/store-gateway.js';
import { misuse } from '../errors.js';
import { fingerprintOfRoute, HEADER_PROCESS, parseStoreKey } from '../identity/store-key.js';
import type { ForgetOptions, ResolveOptions } from '../options/options.js';
import type { StepIndex } from './step-index.js';

/** Acts on a key that it holds, and says whether that has ended the claim. */
type Act = (held: Call, claim: Claim) => Promise<boolean>;

/**
 * Changes keys by hand. It claims a key just as a retry would, so of the two only one gets to act.
 */
export class Repair {
  private readonly holdBack: HoldBack;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly index: StepIndex,
  ) {
    this.holdBack = new HoldBack(gateway.health);
  }

  async resolve(call: Call, record: KeptRecord, { from, route }: ResolveOptions): Promise<boolean> {
    const { gateway } = this;
    if (gateway.fit(call, record).kind === 'done') {
      throw misuse(
        `The result given to resolve() has ${record.body.length} bytes, which is more than maxResponseSize or the store allows.`,
      );
    }
    // What cannot read the attempt's records would write one that the app cannot read.
    const kept = (await this.index.readContext(call)) ?? '';
    // A record has one field for its type's checksum and its head, so one that has a checksum has no room for a context.
    const hasRoom = record.kind === 'response' || !record.typeChecksum;
    const context = hasRoom
      ? { digests: [], kept: () => kept, differenceFrom: () => undefined, matches: () => true }
      : undefined;
    if (!(await gateway.get(call))) {
      const isFromHeader =
        from === 'header' || parseStoreKey(call.storeKey)?.process === HEADER_PROCESS;
      if (route === undefined && isFromHeader) {
        throw misuse(
          "The store does not have this key, and a header's key could be sent to any route. Say which, such as route: 'POST /orders'.",
        );
      }
      // A store completes an absent key for any claim, and refuses once a retry has taken it.
      const absent = {
        ...call,
        fingerprint: route ? fingerprintOfRoute(route) : '',
        context,
      };
      return gateway.complete(absent, claimFor(absent), { ...record, anyRequest: !route });
    }
    return this.takeOver(call, await this.awaitDeath(call), (held, claim) => {
      // The handler's own ttl is not known here, and may be longer than the module's.
      const ttl = Math.max(claim.ttl, call.policy.ttl);
      return gateway.complete({ ...held, context }, { ...claim, ttl }, record);
    });
  }

  async forget(call: Call, { ifState, keepSteps = false }: ForgetOptions): Promise<boolean> {
    const { gateway, index } = this;
    const clearSteps = (): Promise<boolean> =>
      keepSteps ? this.clearAbandonedSteps(call) : index.clear(call);

    if (ifState === undefined) {
      // Steps first: if that fails, the key still blocks a rerun that would skip them.
      const hadSteps = await clearSteps();
      return (await gateway.delete(call)) || hadSteps;
    }
    if (ifState === 'abandoned') {
      return this.takeOver(call, await this.awaitDeath(call), async (held, claim) => {
        await clearSteps();
        return gateway.deleteHeld(held, claim);
      });
    }

    // Such a key cannot be claimed, so it goes first. A retry that then wins the claim keeps the steps.
    const remove = gateway.deleterIf(call, ifState);
    const entry = await gateway.get(call);
    if (!entry || !(await remove())) return false;
    const held = { ...call, fingerprint: entry.fingerprint };
    await this.whileHolding(held, claimFor(held), () => clearSteps().then(() => false));
    return true;
  }

  /** Under `onAbandoned: 'reject'`, such a step would refuse every rerun. */
  private async clearAbandonedSteps(parent: Call): Promise<boolean> {
    const { gateway } = this;
    const remove: Act = (held, claim) => gateway.deleteHeld(held, claim);
    let hasCleared = false;
    for (const { name, state } of await this.index.stepsOf(parent)) {
      if (state !== 'abandoned') continue;
      const step = below(parent, 'step', name);
      if (await this.takeOver(step, await gateway.get(step), remove)) hasCleared = true;
    }
    return hasCleared;
  }

  /** The entry of an abandoned key, once its attempt shows no sign of life. Undefined for any other key. */
  private async awaitDeath(call: Call): Promise<StoreEntry | undefined> {
    const backoff = backoffDelays(untilLapse(Math.max(call.policy.lease, MAX_HOLD_BACK)));
    for (;;) {
      const entry = await this.gateway.get(call);
      if (entry?.state !== 'abandoned') return undefined;
      // A step has a lease of its own, which can outlast its attempt's.
      const mayBeAlive =
        this.holdBack.covers(call.storeKey) ||
        (await this.index.stepsOf(call)).some(({ state }) => state === 'running');
      if (!mayBeAlive) return entry;
      const pause = backoff.next().value;
      if (pause === undefined || !(await this.gateway.pauses.sleep(pause))) return undefined;
    }
  }

  /** False unless the key is still abandoned. If `act` fails, the key is abandoned again. */
  private async takeOver(call: Call, entry: StoreEntry | undefined, act: Act): Promise<boolean> {
    if (entry?.state !== 'abandoned') return false;
    // No longer than it had left, or after a failure the key would outlive its steps.
    const ttl = Math.ceil((await this.gateway.timeLeft(call)) || call.policy.ttl);
    const held = { ...call, fingerprint: entry.fingerprint };
    return this.whileHolding(held, { ...claimFor(held), ttl, mayTakeOver: true }, act);
  }

  /** Claims an abandoned key if `claim` may take over, and otherwise an absent one. */
  private async whileHolding(held: Call, claim: Claim, act: Act): Promise<boolean> {
    const { gateway } = this;
    const found = await gateway.claim(held, claim, 'running');
    if (found.state !== 'acquired') return false;

    let hasEnded = false;
    try {
      if (found.takeover === claim.mayTakeOver) hasEnded = await act(held, claim);
      return hasEnded;
    } finally {
      if (!hasEnded) {
        await gateway.release(held, claim).catch(() => gateway.strays.add(held, claim));
      }
    }
  }
}
