import { retry, type Sleeper } from '../time.js';

/** The "done" marks of one claim. One that lands late must not undo what the claim has written since. */
export class Marks {
  /** Whether the store has said that it took one. */
  isSet = false;
  private inFlight = 0;
  private repeat?: () => Promise<unknown>;

  constructor(
    private readonly pauses: Sleeper,
    private readonly limit: number,
  ) {}

  follow(answer: Promise<boolean>): void {
    this.inFlight++;
    const land = (isStored: boolean): void => {
      this.isSet ||= isStored;
      const { repeat } = this;
      repeat?.().catch(() => retry(this.pauses, this.limit, () => repeat().then(() => true)));
      if (--this.inFlight === 0) this.repeat = undefined;
    };
    answer.then(land, () => land(false));
  }

  /** Takes a write that the store has just made, to make it again after each mark that it overtook. */
  outrank(repeat: () => Promise<unknown>): void {
    if (this.inFlight > 0) this.repeat = repeat;
  }
}
