import { scheduler } from 'node:timers/promises';

/** So that the database works on one batch while this process prepares the next. */
const MAX_IN_FLIGHT = 2;
const MAX_ITEMS = 200;
/** A shorter queue is not worth sharing between two batches. */
const MIN_ITEMS = 16;

const MAX_BYTES = 1024 * 1024;
/** What an item adds to a statement besides its record. */
const ITEM_BYTES = 2048;
/** Larger records have a queue of their own, so that small ones do not wait behind them. */
const LARGE_RECORD = 32 * 1024;

/** Milliseconds for which the queue waits for the batches in flight, before it sends more. */
const MIN_WAIT = 20;
const MAX_WAIT = 320;

/** A batch that fails is tried again in this many parts. Three rounds isolate one item of a full batch. */
const PARTS = 8;

export interface BatchItem {
  readonly key: string;
  readonly record?: Buffer;
}

/**
 * Gives one result for each item, in order. A key may appear twice. If there are several items, it must
 * throw rather than wait for a locked row, and be safe to repeat after it has thrown.
 */
export type RunBatch<Item, Result> = (items: Item[]) => Promise<Result[]>;

export interface BatchOptions {
  /** Whether an error would strike every item alike, so that there is no point in trying them apart. */
  isOutage(error: unknown): boolean;
  /** The server's own limit for one statement. A larger item is sent alone. */
  readonly maxBytes?: number;
}

/**
 * Turns an operation on many keys into a function for one key. Calls that arrive together share one
 * round trip and one commit, and an item that is locked or refused fails by itself.
 */
export function batched<Item extends BatchItem, Result>(
  run: RunBatch<Item, Result>,
  options: BatchOptions,
): (item: Item) => Promise<Result> {
  const small = new BatchQueue(run, options);
  const large = new BatchQueue(run, options);
  return (item) => ((item.record?.length ?? 0) > LARGE_RECORD ? large : small).add(item);
}

/** For a statement that can write a row only once. */
export function firstPerKey<Item extends BatchItem>(items: Item[]): Item[] {
  const seen = new Set<string>();
  return items.filter(({ key }) => !seen.has(key) && seen.add(key));
}

/** Two statements that lock their rows in this order cannot deadlock. */
export function sortByKey<Item extends BatchItem>(items: Item[]): Item[] {
  return items.toSorted((a, b) => (a.key < b.key ? -1 : Number(a.key > b.key)));
}

interface Queued<Item, Result> {
  readonly item: Item;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

class BatchQueue<Item extends BatchItem, Result> {
  private readonly queue: Queued<Item, Result>[] = [];
  /** The batches that the queue is waiting for. */
  private readonly inFlight = new Set<object>();
  /** Also counts the batches that it has stopped waiting for. */
  private unanswered = 0;
  private waitTimer?: NodeJS.Timeout;
  private isScheduled = false;

  constructor(
    private readonly run: RunBatch<Item, Result>,
    private readonly options: BatchOptions,
  ) {}

  add(item: Item): Promise<Result> {
    return new Promise((resolve, reject) => {
      this.queue.push({ item, resolve, reject });
      this.schedule();
    });
  }

  private schedule(): void {
    if (this.isScheduled || this.queue.length === 0) return;
    if (this.inFlight.size >= MAX_IN_FLIGHT) {
      // Longer as batches pile up, so that a slow database gets few large ones.
      const wait = MIN_WAIT * 2 ** (this.unanswered - this.inFlight.size);
      this.waitTimer ??= setTimeout(() => this.stopWaiting(), Math.min(wait, MAX_WAIT));
      return;
    }
    this.isScheduled = true;
    // At the end of this turn of the event loop, so that all its calls join this batch.
    void scheduler.yield().then(() => this.flush());
  }

  /** The batches in flight may be stuck, as on a connection that has died. */
  private stopWaiting(): void {
    this.inFlight.clear();
    this.schedule();
  }

  private async flush(): Promise<void> {
    this.isScheduled = false;
    clearTimeout(this.waitTimer);
    this.waitTimer = undefined;

    const batch = this.takeBatch();
    this.inFlight.add(batch);
    this.unanswered++;
    const sent = this.send(batch);
    this.schedule();

    await sent;
    this.inFlight.delete(batch);
    this.unanswered--;
    this.schedule();
  }

  private takeBatch(): Queued<Item, Result>[] {
    const share = Math.ceil(this.queue.length / (MAX_IN_FLIGHT - this.inFlight.size));
    const maxItems = Math.min(Math.max(share, MIN_ITEMS), MAX_ITEMS);
    let bytesLeft = Math.min(MAX_BYTES, this.options.maxBytes ?? Infinity);
    let count = 0;
    for (const { item } of this.queue) {
      bytesLeft -= ITEM_BYTES + (item.record?.length ?? 0);
      if (count === maxItems || (count > 0 && bytesLeft < 0)) break;
      count++;
    }
    return this.queue.splice(0, count);
  }

  private async send(batch: Queued<Item, Result>[]): Promise<void> {
    try {
      const results = await this.run(batch.map(({ item }) => item));
      batch.forEach((queued, index) => queued.resolve(results[index] as Result));
    } catch (error) {
      if (batch.length === 1 || this.options.isOutage(error)) {
        return batch.forEach((queued) => queued.reject(error));
      }
      const size = Math.ceil(batch.length / PARTS);
      for (let start = 0; start < batch.length; start += size) {
        void this.send(batch.slice(start, start + size));
      }
    }
  }
}
