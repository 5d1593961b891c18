import {
  findDelay,
  ifNoOutbox,
  isRunning,
  parseRow,
  SEARCH,
  type Row,
} from '../follow-ups/entries.js';
import { parseStoreKey, refOf } from '../identity/store-key.js';
import type { FollowUpListOptions } from '../options/options.js';
import type { Runtime } from '../runtime.js';

/** One follow-up that has yet to succeed, as `listFollowUps` gives it. */
export interface ListedFollowUp {
  readonly name: string;
  /** The step that it undoes. Missing if it is from `afterCommit`. */
  readonly step?: string;
  readonly state: NonNullable<FollowUpListOptions['state']>;
  /** Addresses its key with `from: 'ref'`. */
  readonly ref: string;
  /** Missing if it was so long that the store has only a hash. */
  readonly key?: string;
  readonly process: string;
  /** How many times it has been started. */
  readonly tries: number;
  /** When it is next looked at. */
  readonly dueAt: Date;
}

export async function* listFollowUps(
  runtime: Runtime,
  wanted: FollowUpListOptions,
): AsyncGenerator<ListedFollowUp> {
  for await (const row of readOutbox(runtime)) {
    const { name, entry, dueIn } = row;
    const isFollowUp = entry.kind === 'afterCommit' || entry.kind === 'undo';
    if (!isFollowUp || entry.stage === 'done') continue;
    const state = findState(row);
    if ((wanted.name ?? name) !== name || (wanted.state ?? state) !== state) continue;
    const key = parseStoreKey(row.key)?.key;
    yield {
      name,
      ...(entry.step !== undefined && { step: entry.step }),
      state,
      ref: refOf(row.key),
      ...(key !== undefined && { key }),
      process: entry.origin.process,
      tries: entry.tries ?? 0,
      dueAt: new Date(Date.now() + dueIn),
    };
  }
}

/** Every row, a page at a time. There are none on a store with no outbox. */
export async function* readOutbox({ storeClient: store }: Runtime): AsyncGenerator<Row> {
  for (let last: Row | undefined; store.outbox;) {
    const page = await store.inOutbox(SEARCH, (outbox) => outbox.page(last)).catch(ifNoOutbox([]));
    if (page.length === 0) return;
    for (const row of page) yield (last = parseRow(row));
  }
}

function findState(row: Row): ListedFollowUp['state'] {
  const { stage, tries } = row.entry;
  if (stage === 'held') return 'held';
  if (findDelay(row) !== undefined) return 'overdue';
  if (isRunning(row)) return 'running';
  if (tries) return 'failed';
  return row.dueIn > 0 ? 'waiting' : 'due';
}
