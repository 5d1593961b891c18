/** With fewer keys than this timing out, they may be locked rows in a store that works. */
const SILENT_KEYS = 5;
/** Long enough for another instance's client to reconnect, which takes ioredis 5.2 seconds at most, and write. */
const TAKEOVER_DELAY = 6500;
/** A store that keeps failing now and then must not block a dead attempt's key for good. */
export const MAX_TAKEOVER_DELAY = 15_000;
const MAX_DELAYED_KEYS = 10_000;

/** What this process has lately seen of the store, and what follows from that. */
export class StoreHealth {
  /** Counts up, so that a call can tell whether any other was answered while it waited. */
  answers = 0;
  /** Whether the last thing seen was a failure. */
  isFailing = false;
  private recoveredAt = -Infinity;
  private readonly silentKeys = new Set<string>();
  /** When each key's takeover was first delayed in this outage. */
  private readonly delayedSince = new Map<string, number>();

  get isDown(): boolean {
    return this.silentKeys.size >= SILENT_KEYS;
  }

  /**
   * No lease can be renewed during an outage, so a key may look abandoned although its work is running, or
   * its result is about to be written. For a while after one, such a key must count as running.
   */
  delaysTakeover(key: string): boolean {
    if (this.hasRecovered) return false;
    const { delayedSince } = this;
    const since = delayedSince.get(key) ?? performance.now();
    delayedSince.set(key, since);
    const [oldest] = delayedSince.keys();
    if (delayedSince.size > MAX_DELAYED_KEYS) delayedSince.delete(oldest as string);
    return performance.now() - since < MAX_TAKEOVER_DELAY;
  }

  /** An answer counts even if it is late. */
  noteAnswer(): void {
    this.answers++;
    if (!this.isFailing) return;
    this.isFailing = false;
    this.recoveredAt = performance.now();
    this.silentKeys.clear();
  }

  noteFailure(): void {
    if (this.hasRecovered) this.delayedSince.clear();
    this.isFailing = true;
  }

  noteTimeout(key: string, answersWhenSent: number): void {
    this.noteFailure();
    if (answersWhenSent === this.answers && !this.isDown) this.silentKeys.add(key);
  }

  private get hasRecovered(): boolean {
    return !this.isFailing && performance.now() - this.recoveredAt >= TAKEOVER_DELAY;
  }
}
