// A form field as short as `qty[30000000]` parses into an array of that length. Nothing here walks its holes.

type Member = readonly [index: number, value: unknown];

/** A whole number as JavaScript writes it. */
const INDEX = /^(?:0|[1-9]\d*|\d(?:\.\d+)?e\+\d+|Infinity)$/;

/** An array as its length and the members that it has. */
export class SparseArray {
  constructor(
    readonly length: number,
    readonly members: readonly Member[],
    /** What is written for a hole. Stored fingerprints have `undefined` in a form, and nothing elsewhere. */
    readonly hole: '' | 'undefined',
  ) {}
}

/** In order. An index that is too large for an array counts too, although the length ignores it. */
export function membersOf(array: readonly unknown[]): Member[] {
  return Object.entries(array)
    .filter(([name]) => INDEX.test(name))
    .map(([name, value]): Member => [Number(name), value])
    .sort(([a], [b]) => a - b);
}

/** Stored fingerprints depend on this number. */
const SPELT_OUT_HOLES = 100_000;

/**
 * Writes the sparse arrays of one value. Holes are spelt out, as stored fingerprints have them, up to a
 * fixed number and one more for each member. A gap that would pass that is written as `<its length>`.
 */
export class SparseWriter {
  private holesLeft = SPELT_OUT_HOLES;

  write({ length, members, hole }: SparseArray, textOf: (member: unknown) => string): string {
    this.holesLeft += members.length;
    const pieces: string[] = [];
    let next = 0;
    const skipTo = (index: number): void => {
      if (index > next) pieces.push(this.gap(index - next, hole));
      next = index + 1;
    };
    for (const [index, value] of members) {
      skipTo(Math.min(index, length));
      pieces.push(index < length ? textOf(value) : `${index}:${textOf(value)}`);
    }
    skipTo(length);
    // `join` would copy a long gap again at each level of nesting.
    return `[${pieces.reduce((text, piece, at) => (at === 0 ? piece : `${text},${piece}`), '')}]`;
  }

  private gap(holes: number, hole: string): string {
    if (holes > this.holesLeft) return `<${holes}>`;
    this.holesLeft -= holes;
    return hole + `,${hole}`.repeat(holes - 1);
  }
}
