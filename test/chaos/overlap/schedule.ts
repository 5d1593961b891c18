import { chance } from '../../support/random.js';

/** The faults of each round: two or three, dealt from a shuffled deck so that every kind soon has its turn. */
export function* deal(seed: string, kinds: string[]): Generator<string[], never> {
  let deck: string[] = [];
  for (let round = 0; ; round++) {
    // The first rounds take three, so that a short run sees every kind.
    const wantsThree = round * 3 < kinds.length || chance(seed, round, 'three') < 0.5;
    const hand = new Set<string>();
    while (hand.size < Math.min(wantsThree ? 3 : 2, kinds.length)) {
      if (deck.length === 0) {
        deck = kinds.toSorted((a, b) => chance(seed, round, a) - chance(seed, round, b));
      }
      hand.add(deck.pop()!);
    }
    yield [...hand];
  }
}
