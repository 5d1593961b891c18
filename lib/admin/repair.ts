import { backoffDelays, untilLapse, type Sleeper } from '../time.js';
import type { Call } from '../engine/call.js';
import type { Engine } from '../engine/engine.js';
import { MAX_TAKEOVER_DELAY } from '../engine/store-health.js';
import type { KeptRecord } from '../engine/record.js';
import { stepCall } from '../engine/steps.js';
import { newClaim, type Claim, type StoreEntry } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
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
  constructor(
    private readonly engine: Engine,
    private readonly store: StoreClient,
    private readonly index: StepIndex,
    private readonly sleeper: Sleeper,
  ) {}

  async resolve(call: Call, record: KeptRecord, { from, route }: ResolveOptions): Promise<boolean> {
    const { store } = this;
    if (store.fit(call, record).kind === 'done') {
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
    if (!(await store.get(call))) {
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
      return store.complete(absent, newClaim(absent), { ...record, anyRequest: !route });
    }
    return this.takeOver(call, await this.waitUntilAbandoned(call), (held, claim) => {
      // The handler's own ttl is not known here, and may be longer than the module's.
      const ttl = Math.max(claim.ttl, call.policy.ttl);
      return store.complete({ ...held, context }, { ...claim, ttl }, record);
    });
  }

  async forget(call: Call, { ifState, keepSteps = false }: ForgetOptions): Promise<boolean> {
    const { store, index } = this;
    const clearSteps = (): Promise<boolean> =>
      keepSteps ? this.clearAbandonedSteps(call) : index.clear(call);

    if (ifState === undefined) {
      // Steps first: if that fails, the key still blocks a rerun that would skip them.
      const hadSteps = await clearSteps();
      return (await store.delete(call)) || hadSteps;
    }
    if (ifState === 'abandoned') {
      return this.takeOver(call, await this.waitUntilAbandoned(call), async (held, claim) => {
        await clearSteps();
        return this.deleteHeld(held, claim);
      });
    }

    // Such a key cannot be claimed, so it goes first. A retry that then wins the claim keeps the steps.
    const remove = store.prepareDeleteIf(call, ifState);
    const entry = await store.get(call);
    if (!entry || !(await remove())) return false;
    const held = { ...call, fingerprint: entry.fingerprint };
    await this.whileHolding(held, newClaim(held), () => clearSteps().then(() => false));
    return true;
  }

  /** Under `onAbandoned: 'reject'`, such a step would refuse every rerun. */
  private async clearAbandonedSteps(parent: Call): Promise<boolean> {
    const { store } = this;
    const remove: Act = (held, claim) => this.deleteHeld(held, claim);
    let hasCleared = false;
    for (const { name, state } of await this.index.stepsOf(parent)) {
      if (state !== 'abandoned') continue;
      const step = stepCall(parent, 'step', name);
      if (await this.takeOver(step, await store.get(step), remove)) hasCleared = true;
    }
    return hasCleared;
  }

  /** The entry of an abandoned key, once its attempt shows no sign of life. Undefined for any other key. */
  private async waitUntilAbandoned(call: Call): Promise<StoreEntry | undefined> {
    const backoff = backoffDelays(untilLapse(Math.max(call.policy.lease, MAX_TAKEOVER_DELAY)));
    for (;;) {
      const entry = await this.store.get(call);
      if (entry?.state !== 'abandoned') return undefined;
      // A step has a lease of its own, which can outlast its attempt's.
      const mayBeAlive =
        this.store.health.delaysTakeover(call.storeKey) ||
        (await this.index.stepsOf(call)).some(({ state }) => state === 'running');
      if (!mayBeAlive) return entry;
      const pause = backoff.next().value;
      if (pause === undefined || !(await this.sleeper.sleep(pause))) return undefined;
    }
  }

  /** False unless the key is still abandoned. If `act` fails, the key is abandoned again. */
  private async takeOver(call: Call, entry: StoreEntry | undefined, act: Act): Promise<boolean> {
    if (entry?.state !== 'abandoned') return false;
    // No longer than it had left, or after a failure the key would outlive its steps.
    const ttl = Math.ceil((await this.store.timeLeft(call)) || call.policy.ttl);
    const held = { ...call, fingerprint: entry.fingerprint };
    return this.whileHolding(held, { ...newClaim(held), ttl, mayTakeOver: true }, act);
  }

  /** Claims an abandoned key if `claim` may take over, and otherwise an absent one. */
  private async whileHolding(held: Call, claim: Claim, act: Act): Promise<boolean> {
    const writer = this.engine.createWriter(held, claim);
    const found = await writer.acquire(claim.mayTakeOver, 'running');
    if (found.state !== 'acquired') return false;

    let hasEnded = false;
    try {
      if (found.takeover === claim.mayTakeOver) hasEnded = await act(held, claim);
      return hasEnded;
    } finally {
      if (!hasEnded) await writer.discard();
    }
  }

  /** On a store with no `deleteIf`, a fresh lease has to keep others out. */
  private async deleteHeld(held: Call, claim: Claim): Promise<boolean> {
    return (await this.store.renew(held, claim)) && this.store.deleteOwn(held, claim, 'running');
  }
}
