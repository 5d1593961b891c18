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
    if (!this.health.hasFailedWithin(AFTER_FAILURE)) {
      if (this.heldSince.size > 0) this.heldSince.clear();
      return false;
    }
    return performance.now() - (this.heldSince.get(key) ?? Infinity) < PER_KEY;
  }

  noteHeld(key: string): void {
    if (this.heldSince.has(key)) return;
    this.heldSince.set(key, performance.now());
    const [oldest] = this.heldSince.keys();
    if (this.heldSince.size > MAX_KEYS) this.heldSince.delete(oldest as string);
  }
}
