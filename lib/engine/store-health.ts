/** Fewer silent keys than this may be locked rows, in a store that works. */
const SILENT_KEYS = 5;
const PROBE_INTERVAL = 1000;
/** Long enough for another instance's client to reconnect, which takes ioredis 5.2 seconds at most, and write. */
const SETTLING = 6500;

/** What this process has lately seen of the store. */
export class StoreHealth {
  /** Counts up, so that a call can tell whether any other was answered while it waited. */
  answers = 0;
  /** Whether the last thing seen was a failure. */
  isFailing = false;
  /** Counts up at each failure that follows a settled time. */
  spell = 0;
  private recoveredAt = -Infinity;
  private readonly silentKeys = new Set<string>();
  private nextProbeAt = -Infinity;

  get isDown(): boolean {
    return this.silentKeys.size >= SILENT_KEYS;
  }

  get isSettled(): boolean {
    return !this.isFailing && performance.now() - this.recoveredAt >= SETTLING;
  }

  /** While the store is down, one call at a time goes to see whether it is back. */
  startProbe(): boolean {
    const now = performance.now();
    if (now < this.nextProbeAt) return false;
    this.nextProbeAt = now + PROBE_INTERVAL;
    return true;
  }

  endProbe(): void {
    this.nextProbeAt = -Infinity;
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
    if (this.isSettled) this.spell++;
    this.isFailing = true;
  }

  noteTimeout(key: string, answersWhenSent: number): void {
    this.noteFailure();
    if (answersWhenSent === this.answers && !this.isDown) this.silentKeys.add(key);
  }
}
