import type { StoredKey } from '../../engine/store.js';
import { commitId, type Commits } from './transactions.js';
import type { Document } from './driver.js';
import { unfinishedState, type Keys, type KeySummary } from './keys.js';

const PAGE_DOCUMENTS = 500;

/** Reads the states and expiries of keys, and none of their records. */
export class Listing {
  constructor(
    private readonly keys: Keys,
    private readonly commits: Commits,
  ) {}

  async timeLeft(key: string): Promise<number | undefined> {
    const [found] = await this.toStoredKeys(
      await this.keys.summaries({ $eq: Buffer.from(key) }, 1),
    );
    return found?.timeLeft;
  }

  /** MongoDB sorts binary ids by length first, so the keys with one prefix are one range for each length. */
  async *pages(prefix: string): AsyncGenerator<StoredKey[]> {
    const start = Buffer.from(prefix);
    const padded = (length: number, byte: number): Buffer =>
      Buffer.concat([start, Buffer.alloc(length - start.length, byte)]);
    for (let length = start.length; ; length++) {
      // Skips the lengths that no key has.
      const [next] = await this.keys.summaries({ $gte: padded(length, 0) }, 1);
      if (!next) return;
      length = next._id.length;
      yield* this.between(padded(length, 0), padded(length, 0xff));
    }
  }

  private async *between(first: Buffer, last: Buffer): AsyncGenerator<StoredKey[]> {
    for (let from: Document = { $gte: first }; ;) {
      const page = await this.keys.summaries({ ...from, $lte: last }, PAGE_DOCUMENTS);
      yield await this.toStoredKeys(page);
      const end = page[PAGE_DOCUMENTS - 1];
      if (!end) return;
      from = { $gt: end._id };
    }
  }

  private async toStoredKeys(documents: KeySummary[]): Promise<StoredKey[]> {
    const commits = await this.commits.timesLeft(
      documents.flatMap(({ _id, token, joined }) => (joined ? [commitId(_id, token)] : [])),
    );
    return documents.flatMap((document): StoredKey[] => {
      const { _id, token, joined } = document;
      const committed = joined ? commits.get(commitId(_id, token)) : undefined;
      const timeLeft = committed ?? document.timeLeft;
      const isDone = document.hasRecord || committed !== undefined;
      const state = isDone ? 'completed' : unfinishedState(document);
      return state && timeLeft > 0 ? [{ key: _id.toString(), state, timeLeft }] : [];
    });
  }
}
