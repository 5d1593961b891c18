/** So that the database works on one batch while this process prepares the next. */
const MAX_IN_FLIGHT = 2;
const MAX_BATCH = 200;
/** A smaller queue is not worth splitting. */
const MIN_SHARE = 16;
/** Milliseconds for which a queue waits behind batches that are unanswered. */
const MIN_PATIENCE = 20;
const MAX_PATIENCE = 320;

/** The common case of one store operation, for many keys in one statement. */
export interface BatchOperation<Item, Result> {
  /** Must not wait for a locked key. An item that it has not dealt with has no result. */
  together(items: Item[]): Promise<(Result | undefined)[]>;
  /** Deals with any case, and is safe after `together` has had its effect. */
  alone(item: Item): Promise<Result>;
  /** Whether an error would strike each item alike, as an outage does. */
  isGeneral(error: unknown): boolean;
}

interface Pending<Item, Result> {
  readonly item: Item;
  resolve(result: Result | Promise<Result>): void;
  reject(error: unknown): void;
}

/** Gathers the operations that arrive together, so that they share one round trip and one commit. */
export class Batcher<Item, Result> {
  private queue: Pending<Item, Result>[] = [];
  private readonly inFlight = new Set<object>();
  private unanswered = 0;
  private patience?: NodeJS.Timeout;
  private isScheduled = false;

  constructor(private readonly operation: BatchOperation<Item, Result>) {}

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
      const wait = MIN_PATIENCE * 2 ** (this.unanswered - this.inFlight.size);
      this.patience ??= setTimeout(() => this.stopWaiting(), Math.min(wait, MAX_PATIENCE));
      return;
    }
    this.isScheduled = true;
    // After the promises that are ready have run, so that their operations come along.
    queueMicrotask(() => process.nextTick(() => this.flush()));
  }

  private flush(): void {
    this.isScheduled = false;
    clearTimeout(this.patience);
    this.patience = undefined;
    const share = Math.ceil(this.queue.length / (MAX_IN_FLIGHT - this.inFlight.size));
    void this.send(this.queue.splice(0, Math.min(Math.max(share, MIN_SHARE), MAX_BATCH)));
    this.schedule();
  }

  /** The batches in flight may be stuck, as on a connection that has died. */
  private stopWaiting(): void {
    this.inFlight.clear();
    this.schedule();
  }

  private async send(batch: Pending<Item, Result>[]): Promise<void> {
    const { operation } = this;
    this.inFlight.add(batch);
    this.unanswered++;
    let results: (Result | undefined)[] = [];
    try {
      results = await operation.together(batch.map(({ item }) => item));
    } catch (error) {
      // Otherwise one key may be at fault, and only that one must fail.
      if (operation.isGeneral(error)) return batch.forEach((pending) => pending.reject(error));
    } finally {
      this.inFlight.delete(batch);
      this.unanswered--;
      this.schedule();
    }
    batch.forEach((pending, index) =>
      pending.resolve(results[index] ?? operation.alone(pending.item)),
    );
  }
}
