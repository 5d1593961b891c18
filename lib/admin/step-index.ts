import type { Call } from '../engine/call.js';
import { stepCall } from '../engine/steps.js';
import type { KeyState, StoreEntry } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import type { Values } from '../codecs/values.js';
import { isRefusal } from '../errors.js';

/** The index is read in pages, so that a slot that has expired hides no later one. */
const PAGE = 16;

/** One step of a key. A step that threw, or was rolled back, has left nothing to show. */
export interface StepInspection {
  readonly name: string;
  readonly state: KeyState;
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
  async stepsOf(parent: Call): Promise<StepInspection[]> {
    const inspect = async ({ name }: IndexEntry): Promise<StepInspection[]> => {
      if (name === undefined) return [];
      const entry = await this.store.get(stepCall(parent, 'step', name));
      return entry ? [{ name, state: entry.state }] : [];
    };
    const steps = new Map<string, StepInspection>();
    for (const page of await this.pages(parent)) {
      for (const step of (await Promise.all(page.map(inspect))).flat()) steps.set(step.name, step);
    }
    return [...steps.values()];
  }

  /** The context that the first step has kept. Throws if this instance cannot read that, as when it lacks the encryption keys. */
  async readContext(parent: Call): Promise<string | undefined> {
    const slot = stepCall(parent, 'slot', '0');
    const entry = await this.store.get(slot);
    return entry?.state === 'completed' ? this.store.decode(slot, entry).context : undefined;
  }

  /** Removes the steps and the index. False if there were none. */
  async clear(parent: Call): Promise<boolean> {
    const remove = async ({ slot, name }: IndexEntry): Promise<void> => {
      if (name !== undefined) await this.store.delete(stepCall(parent, 'step', name));
      await this.store.delete(slot);
    };
    const pages = await this.pages(parent);
    // The last first, since after a failure an empty page would hide those behind it.
    for (const page of pages.toReversed()) await Promise.all(page.map(remove));
    return pages.length > 0;
  }

  private async pages(parent: Call): Promise<IndexEntry[][]> {
    const read = async (number: number): Promise<IndexEntry[]> => {
      const slot = stepCall(parent, 'slot', String(number));
      const entry = await this.store.get(slot);
      return entry ? [{ slot, name: this.nameIn(slot, entry) }] : [];
    };
    const pages: IndexEntry[][] = [];
    for (let first = 0; ; first += PAGE) {
      const reads = Array.from({ length: PAGE }, (_, offset) => read(first + offset));
      const page = (await Promise.all(reads)).flat();
      if (page.length === 0) return pages;
      pages.push(page);
    }
  }

  private nameIn(slot: Call, entry: StoreEntry): string | undefined {
    if (entry.state !== 'completed') return undefined;
    try {
      return this.values.decodeStepName(this.store.decode(slot, entry).record);
    } catch (error) {
      if (isRefusal(error) && error.code === 'IDEMPOTENCY_RECORD_UNREADABLE') return undefined;
      throw error;
    }
  }
}
