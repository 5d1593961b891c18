import type { StoreHealth } from './store-health.js';

/** Long enough for another instance's client to reconnect, which takes ioredis 5.2 seconds at most, and write. */
const AFTER_FAILURE = 6500;
/** A store that keeps failing now and then must not block a dead attempt's key for good. */
const PER_KEY = 15_000;
const MAX_KEYS = 10_000;

/**
 * After an outage, a lapsed lease may belong to finished work whose result is about to land.
 * So for a moment an abandoned key counts as running.
 */
export class HoldBack {
  private readonly heldSince = new Map<string, number>();

  constructor(private readonly health: StoreHealth) {}

  covers(key: string): boolean {
    const { heldSince } = this;
    if (!this.health.hasFailedWithin(AFTER_FAILURE)) {
      heldSince.clear();
      return false;
    }
    const since = heldSince.get(key) ?? performance.now();
    heldSince.set(key, since);
    const [oldest] = heldSince.keys();
    if (heldSince.size > MAX_KEYS) heldSince.delete(oldest as string);
    return performance.now() - since < PER_KEY;
  }
}
