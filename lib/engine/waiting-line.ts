import { deadline } from '../time.js';

interface Waiter {
  /** Whether it has left the line, by getting in or otherwise. */
  tryEnter(): boolean;
  dismiss(): void;
}

/** First come, first served, and nobody waits for longer than `timeout`. */
export class WaitingLine {
  size = 0;
  /** Two stacks, since taking the first of a long array moves all the rest. */
  private front: Waiter[] = [];
  private readonly back: Waiter[] = [];

  constructor(private readonly timeout: number) {}

  /** `enter` gives nothing while there is no room. So does this, if the time runs out. */
  join<T>(enter: () => T | undefined): Promise<T | undefined> {
    return new Promise((resolve) => {
      let hasLeft = false;
      const leave = (entry?: T): void => {
        if (hasLeft) return;
        hasLeft = true;
        this.size--;
        cancel();
        resolve(entry);
      };
      const cancel = deadline(this.timeout, () => {
        leave();
        this.advance();
      });
      const tryEnter = (): boolean => {
        const entry = hasLeft ? undefined : enter();
        if (entry !== undefined) leave(entry);
        return hasLeft;
      };
      this.size++;
      this.back.push({ tryEnter, dismiss: leave });
    });
  }

  /** Call this when there may be room. */
  advance(): void {
    while (this.first?.tryEnter()) this.front.pop();
  }

  dismissAll(): void {
    for (const waiter of [...this.front.splice(0), ...this.back.splice(0)]) waiter.dismiss();
  }

  private get first(): Waiter | undefined {
    if (this.front.length === 0 && this.back.length > 0) this.front = this.back.splice(0).reverse();
    return this.front.at(-1);
  }
}
