import type { StoreHealth } from './store-health.js';

/** A store that keeps failing now and then must not block a dead attempt's key for good. */
export const MAX_HOLD_BACK = 15_000;
const MAX_KEYS = 10_000;

/**
 * After an outage, a lapsed lease may belong to finished work whose result is about to land.
 * So for a moment an abandoned key counts as running.
 */
export class HoldBack {
  private readonly heldSince = new Map<string, number>();
  private spell = 0;

  constructor(private readonly health: StoreHealth) {}

  covers(key: string): boolean {
    const { heldSince, health } = this;
    if (health.isSettled) return false;
    if (this.spell !== health.spell) heldSince.clear();
    this.spell = health.spell;
    const since = heldSince.get(key) ?? performance.now();
    heldSince.set(key, since);
    const [oldest] = heldSince.keys();
    if (heldSince.size > MAX_KEYS) heldSince.delete(oldest as string);
    return performance.now() - since < MAX_HOLD_BACK;
  }
}
