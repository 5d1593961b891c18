import { newToken, type Claim, type RecordChange, type StoreEntry } from '../../engine/store.js';
import { batched, type BatchItem } from '../batcher.js';
import type { HeldKey, KeyClaim } from '../claim-rule.js';
import { commitId, type Commit, type Commits } from './transactions.js';
import {
  CODE,
  hasCode,
  hasPassed,
  ifMissing,
  isOutage,
  later,
  throwWithoutDocument,
  timeUntil,
  type BinaryIdDocument,
  type ClientSession,
  type Collection,
  type Document,
} from './driver.js';

/** A key's document as it is read, with its times judged by the server. */
interface KeyDocument {
  readonly _id: Buffer;
  /** Changes with every write, so that a write can depend on what was read. */
  readonly version: string;
  /** Empty once a takeover has been released. */
  readonly token: Buffer;
  readonly fingerprint: string;
  readonly takeover: boolean;
  /** Whether a transaction has written a record for this token, which it may or may not commit. */
  readonly joined: boolean;
  /** False for a transactional step, whose key counts only once its transaction has committed. */
  readonly claimed: boolean;
  readonly record?: Buffer;
  /** The id of its commit, once the record has been replaced. The token may have changed since. */
  readonly commit?: Buffer;
  readonly lapsed: boolean;
  readonly expired: boolean;
}

/** What the two collections together say of a key that has a document. */
export interface FoundKey extends HeldKey {
  readonly key: string;
  readonly version: string;
  /** Where a transaction's copy of the record is, if there is one. */
  readonly commitId: string;
  /** When the record expires, if it is a transaction's. */
  readonly committedUntil?: Date;
  /** The id of a record that a transaction has written, and has not been seen to commit. */
  readonly awaitedCommit?: string;
}

const PROJECTION = {
  version: 1,
  token: 1,
  fingerprint: 1,
  takeover: 1,
  joined: 1,
  claimed: 1,
  record: 1,
  commit: 1,
  lapsed: hasPassed('leaseEnd'),
  expired: hasPassed('expiresAt'),
};

/** What a listing reads of a key's document. */
export interface KeySummary extends Pick<
  KeyDocument,
  '_id' | 'token' | 'joined' | 'claimed' | 'lapsed'
> {
  readonly hasRecord: boolean;
  readonly timeLeft: number;
}

const SUMMARY = {
  token: 1,
  joined: 1,
  claimed: 1,
  lapsed: hasPassed('leaseEnd'),
  hasRecord: { $ne: [{ $type: '$record' }, 'missing'] },
  timeLeft: timeUntil('expiresAt'),
};

export function runningFields(
  { token, fingerprint, lease, ttl }: Claim,
  takeover: boolean,
): Document {
  return {
    token: Buffer.from(token),
    fingerprint: { $literal: fingerprint },
    takeover,
    joined: false,
    claimed: true,
    leaseEnd: later(lease),
    expiresAt: later(lease + ttl),
  };
}

export function completedFields({ ttl }: Claim, record: Buffer): Document {
  return { record, joined: false, expiresAt: later(ttl) };
}

/** The key must outlive the record that the transaction has written. */
export function joinedFields({ lease, ttl }: Claim): Document {
  return { joined: true, expiresAt: later(lease + ttl) };
}

/** The state of a key that has no record. A transactional step has none until it commits. */
export function unfinishedState({
  claimed,
  lapsed,
}: Pick<KeyDocument, 'claimed' | 'lapsed'>): 'running' | 'abandoned' | undefined {
  if (!claimed) return undefined;
  return lapsed ? 'abandoned' : 'running';
}

export interface FieldsWrite extends BatchItem {
  readonly fields: Document;
}

interface OrderedWrites extends BatchItem {
  readonly writes: readonly FieldsWrite[];
}

interface Update {
  readonly filter: Document;
  readonly update: Document[];
  readonly upsert?: boolean;
}

/**
 * The collection of keys. No transaction of the app ever writes to it, so no write here waits for one.
 * What a request needs is batched. The server counts the documents that a batch has matched, and does not
 * name them. So `replace` and `removeClaim` may answer false for a write that happened: read the key again.
 */
export class Keys {
  readonly read = batched((items: BatchItem[]) => this.readAll(items), { isOutage });
  readonly create = batched((items: FieldsWrite[]) => this.createAll(items), { isOutage });
  readonly createInOrder = batched((items: OrderedWrites[]) => this.createAllInOrder(items), {
    isOutage,
  });
  readonly replace = batched(
    (items: (FieldsWrite & { seen: FoundKey })[]) => this.replaceAll(items),
    { isOutage },
  );
  readonly amend = batched((items: (FieldsWrite & KeyClaim)[]) => this.amendAll(items), {
    isOutage,
  });
  readonly renew = batched((items: KeyClaim[]) => this.renewAll(items), { isOutage });
  readonly removeClaim = batched((items: KeyClaim[]) => this.removeClaims(items), { isOutage });

  constructor(
    private readonly collection: Collection<BinaryIdDocument>,
    private readonly commits: Commits,
  ) {}

  /** The first documents in a range of ids, expired ones too. One batch holds them, so no cursor stays open. */
  summaries(range: Document, limit: number): Promise<KeySummary[]> {
    return this.collection
      .find<KeySummary>(
        { _id: range },
        { projection: SUMMARY, sort: { _id: 1 }, limit, batchSize: limit + 1 },
      )
      .toArray();
  }

  /** Removes a document, unless it has changed since it was read. */
  async remove({ key, version }: FoundKey): Promise<boolean> {
    return (await this.collection.deleteOne({ _id: Buffer.from(key), version })).deletedCount === 1;
  }

  /** Puts a new record in the key's own document, unless the key has changed or expired since it was read. */
  async replaceRecord(
    seen: FoundKey,
    { record, token = seen.token, ttl }: RecordChange,
    session?: ClientSession,
  ): Promise<boolean> {
    const { key, version, committedUntil: expiry = '$expiresAt' } = seen;
    const fields = {
      version: newToken(),
      token: Buffer.from(token),
      record,
      joined: false,
      commit: session && Buffer.from(seen.commitId),
      expiresAt: ttl === undefined ? expiry : later(ttl),
    };
    const filter = { _id: Buffer.from(key), version, $expr: { $gt: [expiry, '$$NOW'] } };
    const { matchedCount } = await this.collection
      .updateOne(filter, [{ $set: fields }], { session })
      .catch(throwWithoutDocument);
    return matchedCount === 1;
  }

  private async readAll(items: BatchItem[]): Promise<(FoundKey | undefined)[]> {
    const documents = await this.find<KeyDocument>(items, PROJECTION);
    const commits = await this.commits.read(
      [...documents].flatMap(([key, { joined, token }]) => (joined ? [commitId(key, token)] : [])),
    );
    return items.map(({ key }) => {
      const document = documents.get(key);
      return document && toFoundKey(key, document, commits.get(commitId(key, document.token)));
    });
  }

  /** Writes a key if it has no document. It is an upsert, since an insert cannot read the server's clock. */
  private async createAll(items: FieldsWrite[]): Promise<boolean[]> {
    const { upsertedIds } = await this.write(
      items.map(({ key, fields }) => ({
        filter: { _id: Buffer.from(key) },
        update: [ifMissing('version', whole(fields))],
        upsert: true,
      })),
    );
    return items.map((_, index) => index in upsertedIds);
  }

  /** Says how many of each item's keys it has written. A key that has a document is a duplicate, which ends the batch. */
  private async createAllInOrder(items: OrderedWrites[]): Promise<number[]> {
    const operations = items.flatMap(({ writes }) =>
      writes.map(({ key, fields }) => ({
        updateOne: {
          filter: { _id: Buffer.from(key), version: { $exists: false } },
          update: [{ $replaceWith: whole(fields) }],
          upsert: true,
        },
      })),
    );
    let left = operations.length;
    try {
      await this.collection.bulkWrite(operations, { ordered: true });
    } catch (error) {
      if (!hasCode(error, CODE.duplicateKey)) throwWithoutDocument(error);
      left = (error as { writeErrors: [{ index: number }] }).writeErrors[0].index;
    }
    return items.map(({ writes }) => {
      const count = Math.min(left, writes.length);
      left -= count;
      return count;
    });
  }

  /** Writes a whole document, unless the key has changed since it was read. */
  private async replaceAll(items: (FieldsWrite & { seen: FoundKey })[]): Promise<boolean[]> {
    const { matchedCount } = await this.write(
      items.map(({ key, seen, fields }) => ({
        filter: { _id: Buffer.from(key), version: seen.version },
        update: [{ $replaceWith: whole(fields) }],
      })),
    );
    return items.map(() => matchedCount === items.length);
  }

  /** Sets some fields, if the key is this claim's. */
  private amendAll(items: (FieldsWrite & KeyClaim)[]): Promise<boolean[]> {
    return this.updateOwn(items, ({ key, claim, fields }) => ({
      filter: heldBy(key, claim),
      update: [{ $set: { ...fields, version: newToken() } }],
    }));
  }

  private renewAll(items: KeyClaim[]): Promise<boolean[]> {
    return this.updateOwn(items, ({ key, claim }) => {
      const { lease, ttl } = claim;
      const renewal = {
        leaseEnd: later(lease),
        expiresAt: later(lease + ttl),
        version: newToken(),
      };
      return {
        filter: { ...heldBy(key, claim), claimed: true, $expr: { $not: hasPassed('expiresAt') } },
        update: [ifMissing('record', { $mergeObjects: ['$$ROOT', renewal] })],
      };
    });
  }

  /** Removes a claim that has left no trace: no takeover, no record and no transaction. */
  private async removeClaims(items: KeyClaim[]): Promise<boolean[]> {
    const untouched = { takeover: false, joined: false, record: { $exists: false } };
    const { deletedCount } = await this.collection.bulkWrite(
      items.map(({ key, claim }) => ({
        deleteOne: { filter: { ...heldBy(key, claim), ...untouched } },
      })),
      { ordered: false },
    );
    return items.map(() => deletedCount === items.length);
  }

  /** Says of each update whether it matched. If only some did, it repeats those whose key has their token. */
  private async updateOwn<Item extends KeyClaim>(
    items: Item[],
    toUpdate: (item: Item) => Update,
  ): Promise<boolean[]> {
    if (items.length === 0) return [];
    const { matchedCount } = await this.write(items.map(toUpdate));
    if (matchedCount === 0 || matchedCount === items.length) {
      return items.map(() => matchedCount > 0);
    }

    const found = await this.find<Pick<KeyDocument, '_id' | 'token'>>(items, { token: 1 });
    const own = items.filter(({ key, claim }) => found.get(key)?.token.toString() === claim.token);
    if (own.length === items.length) {
      throw new Error('The batch must be split to tell which matched.');
    }
    const results = await this.updateOwn(own, toUpdate);
    const matched = new Set(own.filter((_, index) => results[index]));
    return items.map((item) => matched.has(item));
  }

  private async find<T extends BinaryIdDocument>(
    items: BatchItem[],
    projection: Document,
  ): Promise<Map<string, T>> {
    const filter = { _id: { $in: items.map(({ key }) => Buffer.from(key)) } };
    const documents = await this.collection
      .find<T>(filter, { projection, batchSize: items.length + 1 })
      .toArray();
    return new Map(documents.map((document) => [document._id.toString(), document]));
  }

  private async write(updates: Update[]): Promise<{ matchedCount: number; upsertedIds: object }> {
    const [only] = updates;
    if (!only || updates.length > 1) {
      const operations = updates.map((updateOne) => ({ updateOne }));
      return this.collection.bulkWrite(operations, { ordered: false }).catch(throwWithoutDocument);
    }
    try {
      const { filter, update, upsert } = only;
      const result = await this.collection.updateOne(filter, update, { upsert });
      return { matchedCount: result.matchedCount, upsertedIds: result.upsertedCount ? [true] : [] };
    } catch (error) {
      // Of two racing upserts, the server retries the loser only if the collection has no collation.
      if (only.upsert && hasCode(error, CODE.duplicateKey)) {
        return { matchedCount: 1, upsertedIds: [] };
      }
      return throwWithoutDocument(error);
    }
  }
}

function toFoundKey(key: string, document: KeyDocument, commit?: Commit): FoundKey {
  const { version, takeover, token, joined } = document;
  const id = commitId(key, token);
  return {
    key,
    version,
    takeover,
    token: token.toString(),
    entry: toEntry(document, commit),
    commitId: joined ? id : (document.commit?.toString() ?? id),
    committedUntil: commit?.expiresAt,
    awaitedCommit: joined && !commit ? id : undefined,
  };
}

function toEntry(document: KeyDocument, commit: Commit | undefined): StoreEntry | undefined {
  const { fingerprint } = document;
  const { record, expired } = commit ?? document;
  if (expired) return undefined;
  if (record) return { state: 'completed', fingerprint, record };
  const state = unfinishedState(document);
  return state && { state, fingerprint };
}

function heldBy(key: string, { token }: Claim): Document {
  return { _id: Buffer.from(key), token: Buffer.from(token) };
}

function whole(fields: Document): Document {
  return { _id: '$_id', version: newToken(), ...fields };
}
