import type { KeyState, StoredKey } from '../../engine/store.js';

/** How many rows one statement of a listing reads. */
export const PAGE_ROWS = 500;

/** A key, its state, and the milliseconds that it has left, which are 0 or fewer once it has expired. */
export type ListedRow = readonly [key: string, state: string, timeLeft: string];

export interface KeyIndex {
  /** Whether keys sort as bytes, so that those with one prefix are neighbours. */
  readonly isBytewise: boolean;
  /** The next `PAGE_ROWS` rows of the primary key, expired ones too. */
  read(comparison: '>=' | '>', key: string): Promise<ListedRow[]>;
}

/** Rows are filtered here. With a filter in its WHERE, one statement could read the whole table to fill a page. */
export async function* listKeys(index: KeyIndex, prefix: string): AsyncGenerator<StoredKey[]> {
  let rows = await index.read('>=', index.isBytewise ? prefix : '');
  for (;;) {
    yield rows
      .map(([key, state, left]) => ({ key, state: state as KeyState, timeLeft: Number(left) }))
      .filter(({ key, timeLeft }) => timeLeft > 0 && key.startsWith(prefix));
    const last = rows[PAGE_ROWS - 1]?.[0];
    if (last === undefined || (index.isBytewise && !last.startsWith(prefix))) return;
    rows = await index.read('>', last);
  }
}

/** Of the one row that a read by key has found, unless it has expired. */
export function timeLeftIn([row]: ListedRow[]): number | undefined {
  const timeLeft = Number(row?.[2]);
  return timeLeft > 0 ? timeLeft : undefined;
}
