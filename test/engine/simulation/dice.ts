import { chance } from '../../support/random.js';

/** Every choice of one play, made by its seed alone. */
export class Dice {
  private draws = 0;

  constructor(private readonly seed: string) {}

  readonly random = () => chance(this.seed, this.draws++);

  odds(share: number) {
    return this.random() < share;
  }

  pick<T>(choices: T[]): T {
    return choices[Math.floor(this.random() * choices.length)];
  }
}
