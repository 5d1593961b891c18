import { startTimer } from '../time.js';
import type { Slot } from './slot.js';

/**
 * Stored times are wall-clock times, because other processes read them. This process also times
 * the leases that it wrote, so that a step of its clock does not make it take over its own work.
 */
export class OwnLeases {
  private readonly live = new Map<string, { token: string; timer: NodeJS.Timeout }>();

  note(key: string, slot: Slot | null, now: number): void {
    clearTimeout(this.live.get(key)?.timer);
    this.live.delete(key);
    if (!slot || slot.leaseEnd <= now) return;
    const timer = startTimer(slot.leaseEnd - now, () => this.live.delete(key)).unref();
    this.live.set(key, { token: slot.token, timer });
  }

  /** The slot to decide by, or undefined if it has expired. It is never written. */
  current(key: string, slot: Slot | undefined, now: number): Slot | undefined {
    if (!slot) return undefined;
    if (this.live.get(key)?.token === slot.token) return { ...slot, leaseEnd: Infinity };
    return slot.expiresAt > now ? slot : undefined;
  }
}
