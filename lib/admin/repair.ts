import { backoffDelays, untilLapse, type Sleeper } from '../time.js';
import type { Call } from '../engine/call.js';
import type { Engine } from '../engine/engine.js';
import { MAX_TAKEOVER_DELAY } from '../engine/store-health.js';
import { hasRoomForContext, type KeptRecord } from '../engine/record.js';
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
        `The result given to resolve() has ${record.body.length} bytes, which is more than maxResponseSize or the store allows. ` +
          'Shorten it, or raise maxResponseSize if that is the lower limit.',
      );
    }
    const first = await this.index.firstSlot(call);
    // What cannot read the attempt's records would write one that the app cannot read.
    const kept = (first && store.decode(first.slot, first.entry).context) ?? '';
    const hasRoom = hasRoomForContext(record);
    const context = hasRoom
      ? {
          digests: () => [],
          kept: () => kept,
          differenceFrom: () => undefined,
          matches: () => true,
        }
      : undefined;
    const owner = hasRoom ? call.owner : undefined;
    const complete: Act = (held, claim) => {
      // The handler's own ttl is not known here, and may be longer than the module's.
      const ttl = Math.max(claim.ttl, call.policy.ttl);
      return store.complete({ ...held, context, owner }, { ...claim, ttl }, record);
    };
    if (!(await store.get(call))) {
      if (first) return this.holdFailed(call, complete);
      const isFromHeader =
        from === 'header' || parseStoreKey(call.storeKey)?.process === HEADER_PROCESS;
      if (route === undefined && isFromHeader) {
        throw misuse(
          "The store does not have this key, and a header's key could be sent to any route. " +
            "To import it, say which, such as route: 'POST /orders'. If it should exist, check the scope and the tenant.",
        );
      }
      // A store completes an absent key for any claim, and refuses once a retry has taken it.
      const absent = {
        ...call,
        fingerprint: route ? fingerprintOfRoute(route) : '',
        context,
        owner,
      };
      return store.complete(absent, newClaim(absent), { ...record, anyRequest: !route });
    }
    return this.takeOver(call, await this.waitUntilAbandoned(call), complete);
  }

  async forget(
    call: Call,
    { ifState, keepSteps = false }: ForgetOptions,
    removeKey = (): Promise<boolean> => this.store.delete(call),
  ): Promise<boolean> {
    const { store, index } = this;
    const clearSteps = (): Promise<boolean> =>
      keepSteps ? this.clearAbandonedSteps(call) : index.clear(call);

    if (ifState === undefined) {
      // Steps first: if that fails, the key still blocks a rerun that would skip them.
      const hadSteps = await clearSteps();
      return (await removeKey()) || hadSteps;
    }
    if (ifState === 'abandoned') {
      return this.takeOver(call, await this.waitUntilAbandoned(call), async (held, claim) => {
        await clearSteps();
        return this.deleteHeld(held, claim);
      });
    }
    if (ifState === 'failed') {
      let hadSteps = false;
      await this.holdFailed(call, async () => {
        hadSteps = await clearSteps();
        return false;
      });
      return hadSteps;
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
    const remove: Act = (held, claim) => this.deleteHeld(held, claim);
    let hasCleared = false;
    for (const { step, entry } of await this.index.stepsOf(parent)) {
      if (await this.takeOver(step, entry, remove)) hasCleared = true;
    }
    return hasCleared;
  }

  /** The entry of an abandoned key, once its attempt shows no sign of life. Undefined for any other key. */
  private waitUntilAbandoned(call: Call): Promise<StoreEntry | undefined> {
    return this.waitUntilIdle(call, async () => {
      const entry = await this.store.get(call);
      return entry?.state === 'abandoned' ? entry : undefined;
    });
  }

  /** What `find` gives, once the key's attempt shows no sign of life. Undefined as soon as it finds nothing. */
  private async waitUntilIdle<T>(
    call: Call,
    find: () => Promise<T | undefined>,
  ): Promise<T | undefined> {
    const backoff = backoffDelays(untilLapse(Math.max(call.policy.lease, MAX_TAKEOVER_DELAY)));
    for (;;) {
      const found = await find();
      if (!found) return undefined;
      // A step has a lease of its own, which can outlast its attempt's.
      const mayBeAlive =
        this.store.health.delaysTakeover(call.storeKey) ||
        (await this.index.stepsOf(call)).some(({ entry }) => entry.state === 'running');
      if (!mayBeAlive) return found;
      const pause = backoff.next().value;
      if (pause === undefined || !(await this.sleeper.sleep(pause))) return undefined;
    }
  }

  /** Claims a failed key for the request that made its steps. Unless `act` ends the claim, the key is absent again. */
  private async holdFailed(call: Call, act: Act): Promise<boolean> {
    const { store, index } = this;
    const first = await this.waitUntilIdle(call, async () =>
      (await store.get(call)) ? undefined : index.firstSlot(call),
    );
    if (!first) return false;
    const ttl = Math.ceil((await store.timeLeft(first.slot)) || call.policy.ttl);
    const held = { ...call, fingerprint: first.entry.fingerprint };
    return this.whileHolding(held, { ...newClaim(held), ttl }, async (_, claim) => {
      // Before the claim, the key may have been forgotten, and used by another request.
      const slot = (await index.firstSlot(call))?.entry;
      const isSame =
        slot?.fingerprint === held.fingerprint && slot.record.equals(first.entry.record);
      return isSame && act(held, claim);
    });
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
