/** So that the database works on one batch while this process prepares the next. */
const MAX_IN_FLIGHT = 2;
const MAX_BATCH = 200;
/** Milliseconds after which a batch that is still unanswered stops holding up the next. */
const SLOW_BATCH = 20;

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
  private inFlight = 0;
  private isScheduled = false;

  constructor(private readonly operation: BatchOperation<Item, Result>) {}

  add(item: Item): Promise<Result> {
    return new Promise((resolve, reject) => {
      this.queue.push({ item, resolve, reject });
      this.schedule();
    });
  }

  private schedule(): void {
    if (this.isScheduled || this.queue.length === 0 || this.inFlight >= MAX_IN_FLIGHT) return;
    this.isScheduled = true;
    setImmediate(() => {
      this.isScheduled = false;
      void this.send(this.queue.splice(0, MAX_BATCH));
      this.schedule();
    });
  }

  private async send(batch: Pending<Item, Result>[]): Promise<void> {
    const { operation } = this;
    const giveWay = this.takeTurn();
    let results: (Result | undefined)[] = [];
    try {
      results = await operation.together(batch.map(({ item }) => item));
    } catch (error) {
      // Otherwise one key may be at fault, and only that one must fail.
      if (operation.isGeneral(error)) return batch.forEach((pending) => pending.reject(error));
    } finally {
      giveWay();
    }
    batch.forEach((pending, index) =>
      pending.resolve(results[index] ?? operation.alone(pending.item)),
    );
  }

  private takeTurn(): () => void {
    this.inFlight++;
    let isOver = false;
    const giveWay = (): void => {
      if (isOver) return;
      isOver = true;
      clearTimeout(timer);
      this.inFlight--;
      this.schedule();
    };
    const timer = setTimeout(giveWay, SLOW_BATCH);
    return giveWay;
  }
}
