import { after } from '../core/engine/timers.js';
import type { Slot } from './slot.js';

/** How long a write that has been given up is looked out for. */
const WATCH = 10 * 60 * 1000;

interface Watched {
  /** The marks of the writes that may still land. */
  readonly late: string[];
  /** What this process's latest turn on the key has left there. */
  latest?: { readonly slot: Slot | undefined };
}

/** A write that has been given up may land on top of later ones. This knows it, and what it replaced. */
export class LateWrites {
  private readonly keys = new Map<string, Watched>();

  /** Looks out for a write, or without a slot a removal, until the function that it returns is called. */
  watch(key: string, slot: Slot | undefined): () => void {
    const watched = this.keys.get(key) ?? { late: [] };
    const mark = markOf(slot);
    this.keys.set(key, watched);
    watched.late.push(mark);
    let isWatching = true;
    const stop = (): void => {
      if (!isWatching) return;
      isWatching = false;
      clearTimeout(timer);
      watched.late.splice(watched.late.indexOf(mark), 1);
      if (watched.late.length === 0) this.keys.delete(key);
    };
    const timer = after(WATCH, stop).unref();
    return stop;
  }

  note(key: string, slot: Slot | undefined): void {
    const watched = this.keys.get(key);
    if (watched) watched.latest = { slot };
  }

  /** The slot that belongs under the key, which is `stored` unless a late write has put that there. */
  undo(key: string, stored: Slot | undefined): Slot | undefined {
    const { late, latest } = this.keys.get(key) ?? {};
    if (!latest || !late?.includes(markOf(stored))) return stored;
    if (markOf(latest.slot) === markOf(stored)) return stored;
    // Finished work is good news, however late.
    return stored?.record !== undefined && latest.slot?.record === undefined ? stored : latest.slot;
  }
}

function markOf(slot: Slot | undefined): string {
  return slot ? `${slot.token} ${slot.leaseEnd} ${slot.expiresAt}` : '';
}
