import type { Call } from '../engine/call.js';
import { stepCall } from '../engine/steps.js';
import type { StoreEntry } from '../engine/store.js';
import type { CompletedEntry, StoreClient } from '../engine/store-client.js';
import type { Values } from '../codecs/values.js';
import { isRefusal } from '../errors.js';

/** The index is read in pages, so that a slot that has expired hides no later one. */
const PAGE = 16;

/** A step that threw, or was rolled back, has left no entry. */
export interface FoundStep {
  readonly name: string;
  readonly step: Call;
  readonly entry: StoreEntry;
}

interface IndexEntry {
  readonly slot: Call;
  /** Missing if the slot holds no name that can be read. */
  readonly name?: string;
}

/** Finds a key's steps through the numbered slots that `Steps` has filled with their names. */
export class StepIndex {
  constructor(
    private readonly store: StoreClient,
    private readonly values: Values,
  ) {}

  /** In the order in which they first began. */
  async stepsOf(parent: Call): Promise<FoundStep[]> {
    const find = async ({ name }: IndexEntry): Promise<FoundStep[]> => {
      if (name === undefined) return [];
      const step = stepCall(parent, 'step', name);
      const entry = await this.store.get(step);
      return entry ? [{ name, step, entry }] : [];
    };
    const steps = new Map<string, FoundStep>();
    for (const page of await this.pages(parent)) {
      for (const found of (await Promise.all(page.map(find))).flat()) steps.set(found.name, found);
    }
    return [...steps.values()];
  }

  /** It has the fingerprint and the context of the key. A key that is absent, and has this, is failed. */
  async firstSlot(parent: Call): Promise<{ slot: Call; entry: CompletedEntry } | undefined> {
    const slot = stepCall(parent, 'slot', '0');
    const entry = await this.store.get(slot);
    return entry?.state === 'completed' ? { slot, entry } : undefined;
  }

  /** Removes the steps and the index. False if there were none. */
  async clear(parent: Call): Promise<boolean> {
    const remove = async ({ slot, name }: IndexEntry): Promise<void> => {
      if (name !== undefined) await this.store.delete(stepCall(parent, 'step', name));
      await this.store.delete(slot);
    };
    const pages = await this.pages(parent);
    // The last first, since after a failure an empty page would hide those behind it.
    // The first slot goes after all others, so that until then the key is still listed as failed.
    const [first = [], ...later] = pages;
    for (const page of [...later.toReversed(), first.slice(1), first.slice(0, 1)]) {
      await Promise.all(page.map(remove));
    }
    return pages.length > 0;
  }

  private async pages(parent: Call): Promise<IndexEntry[][]> {
    const read = async (number: number): Promise<IndexEntry[]> => {
      const slot = stepCall(parent, 'slot', String(number));
      const entry = await this.store.get(slot);
      return entry ? [{ slot, name: await this.nameIn(slot, entry) }] : [];
    };
    const pages: IndexEntry[][] = [];
    for (let first = 0; ; first += PAGE) {
      const reads = Array.from({ length: PAGE }, (_, offset) => read(first + offset));
      const page = (await Promise.all(reads)).flat();
      if (page.length === 0) return pages;
      pages.push(page);
    }
  }

  private nameIn(slot: Call, entry: StoreEntry): Promise<string | undefined> {
    return unlessUnreadable(() =>
      entry.state === 'completed'
        ? this.values.decodeStepName(this.store.decode(slot, entry).record)
        : undefined,
    );
  }
}

/** Undefined if `read` meets a record that cannot be read. Any other failure is thrown. */
export async function unlessUnreadable<T>(read: () => T | Promise<T>): Promise<T | undefined> {
  try {
    return await read();
  } catch (error) {
    if (isRefusal(error) && error.code === 'IDEMPOTENCY_RECORD_UNREADABLE') return undefined;
    throw error;
  }
}
