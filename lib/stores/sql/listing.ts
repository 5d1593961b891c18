import type { KeyState, StoredKey } from '../../engine/store.js';

/** How many rows one statement of a listing reads. */
export const PAGE_ROWS = 500;

/** A key, its state, and the milliseconds that it has left, which are 0 or fewer once it has expired. */
export type ListedRow = readonly [key: string, state: string, timeLeft: string];

export interface KeyIndex {
  /** Whether the keys with one prefix are neighbours in the index. */
  sortsAsBytes(): boolean | Promise<boolean>;
  /** The next `PAGE_ROWS` rows of the primary key, expired ones too. */
  readPage(comparison: '=' | '>=' | '>', key: string): Promise<ListedRow[]>;
}

/** Rows are filtered here. With a filter in its WHERE, one statement could read the whole table to fill a page. */
export async function* listKeys(index: KeyIndex, prefix: string): AsyncGenerator<StoredKey[]> {
  const sortsAsBytes = await index.sortsAsBytes();
  let rows = await index.readPage('>=', sortsAsBytes ? prefix : '');
  for (;;) {
    yield rows
      .map(([key, state, left]) => ({ key, state: state as KeyState, timeLeft: Number(left) }))
      .filter(({ key, timeLeft }) => timeLeft > 0 && key.startsWith(prefix));
    const last = rows[PAGE_ROWS - 1]?.[0];
    if (last === undefined || (sortsAsBytes && !last.startsWith(prefix))) return;
    rows = await index.readPage('>', last);
  }
}

export async function readTimeLeft(index: KeyIndex, key: string): Promise<number | undefined> {
  const [row] = await index.readPage('=', key);
  const timeLeft = Number(row?.[2]);
  return timeLeft > 0 ? timeLeft : undefined;
}
