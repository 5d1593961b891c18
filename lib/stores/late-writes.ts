import { startTimer } from '../time.js';
import type { Slot } from './slot.js';

/** How long a write that has been given up is looked out for. */
const WATCH = 10 * 60 * 1000;

interface Watched {
  /** Each write that may still land, with its mark. */
  readonly late: Map<object, string>;
  /** What this process's latest turn on the key has left there. */
  latest?: { readonly slot: Slot | undefined };
  /** The token of the slot that this process wrote last. */
  ownToken?: string;
}

/** A write that has been given up may land on top of later ones. This knows it, and what it replaced. */
export class LateWrites {
  private readonly keys = new Map<string, Watched>();

  /** Looks out for a write, or without a slot a removal, until the function that it returns is called. */
  watch(key: string, slot: Slot | undefined): () => void {
    const watched = this.keys.get(key) ?? { late: new Map<object, string>() };
    const stop = (): void => {
      clearTimeout(timer);
      watched.late.delete(timer);
      if (watched.late.size === 0 && this.keys.get(key) === watched) this.keys.delete(key);
    };
    const timer = startTimer(WATCH, stop).unref();
    watched.late.set(timer, markOf(slot));
    this.keys.set(key, watched);
    return stop;
  }

  /** After a turn that found `stored`, and has left `slot`. */
  note(key: string, stored: Slot | undefined, slot: Slot | undefined): void {
    const watched = this.keys.get(key);
    if (!watched) return;
    const hasChanged = !watched.latest || markOf(watched.latest.slot) !== markOf(stored);
    const landed = [...watched.late].find(([, mark]) => mark === markOf(stored));
    // A write lands once.
    if (landed && hasChanged) watched.late.delete(landed[0]);
    watched.latest = { slot };
    if (slot !== stored) watched.ownToken = slot?.token;
  }

  /** The slot that belongs under the key, which is `stored` unless a late write has put that there. */
  undo(key: string, stored: Slot | undefined): Slot | undefined {
    const { late, latest, ownToken } = this.keys.get(key) ?? {};
    if (!late || !latest || ![...late.values()].includes(markOf(stored))) return stored;
    const { slot } = latest;
    if (markOf(slot) === markOf(stored)) return stored;
    if (slot?.record !== undefined) return slot;
    // Another process may have released its own claim.
    if (!stored) return slot?.token === ownToken ? slot : undefined;
    // Finished work is good news, however late.
    return stored.record === undefined ? slot : stored;
  }
}

function markOf(slot: Slot | undefined): string {
  return slot ? `${slot.token} ${slot.leaseEnd} ${slot.expiresAt}` : '';
}
