/** What the code around some work has made of it. After `unknown`, it may or may not have been rolled back. */
export type Verdict = 'stands' | 'undone' | 'unknown';

/** Ends a key as the verdict says. Resolves to false if another attempt now owns the key. */
type Settle = (verdict: Verdict) => Promise<boolean>;

/**
 * Code around protected work that can still undo it: an interceptor, a decorator, or a transaction that the
 * store cannot join. The work returns to it as usual, but its key stays claimed until that code has ended.
 */
export class Enclosure {
  private readonly waiting: Settle[] = [];
  private ending?: Promise<boolean>;

  /** Whether a key waits for the verdict, so that no result may reach the caller yet. */
  get isAwaited(): boolean {
    return this.waiting.length > 0;
  }

  /** Returns false, and never calls `settle`, if this has ended already. */
  onEnd(settle: Settle): boolean {
    if (!this.ending) this.waiting.push(settle);
    return !this.ending;
  }

  /** Only the first verdict counts. Resolves once the keys have ended, to false if another attempt owns one. */
  end(verdict: Verdict): Promise<boolean> {
    return (this.ending ??= Promise.all(this.waiting.map((settle) => settle(verdict))).then(
      (results) => results.every(Boolean),
    ));
  }
}
