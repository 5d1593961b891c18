/** Lets at most `limit` tasks run at once, in the order that they came. */
export class Turns {
  private readonly waiting = new Set<() => void>();
  private running = 0;

  constructor(private readonly limit: number) {}

  async take<T>(task: () => Promise<T>): Promise<T> {
    if (this.running < this.limit) this.running++;
    else await new Promise<void>((start) => this.waiting.add(start));
    try {
      return await task();
    } finally {
      const [next] = this.waiting;
      if (next && this.waiting.delete(next)) next();
      else this.running--;
    }
  }
}
