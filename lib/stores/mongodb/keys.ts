import { newToken, type Claim } from '../../engine/store.js';
import { Batcher } from '../batcher.js';
import {
  CODE,
  hasCode,
  hasPassed,
  isGeneral,
  later,
  throwWithoutDocument,
  TIME_LEFT,
  type Identified,
  type Collection,
  type Document,
} from './driver.js';

/** A key's document as it is read, with its times judged by the server. */
export interface KeyDocument {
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
  readonly lapsed: boolean;
  readonly expired: boolean;
}

const PROJECTION = {
  version: 1,
  token: 1,
  fingerprint: 1,
  takeover: 1,
  joined: 1,
  claimed: 1,
  record: 1,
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
  timeLeft: TIME_LEFT,
};

export function running({ token, fingerprint, lease, ttl }: Claim, takeover: boolean): Document {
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

export function completed({ ttl }: Claim, record: Buffer): Document {
  return { record, joined: false, expiresAt: later(ttl) };
}

/** The key must outlive the record that the transaction has written. */
export function joined({ lease, ttl }: Claim): Document {
  return { joined: true, expiresAt: later(lease + ttl) };
}

interface Update {
  readonly filter: Document;
  readonly update: Document[];
  readonly upsert?: boolean;
}

/** The collection of keys. No transaction ever writes to it, so no write here waits for one. */
export class Keys {
  private readonly amendments = new Batcher<Update & { key: string; version: string }, boolean>({
    together: async (items) => {
      if ((await this.writeAll(items)).matchedCount === items.length) return items.map(() => true);
      // The server counts the matches, and does not name them.
      const found = await this.read(items.map(({ key }) => key));
      return items.map(({ key, version }) => found.get(key)?.version === version || undefined);
    },
    alone: async (item) => (await this.write(item)).matchedCount === 1,
    isGeneral,
  });

  constructor(private readonly collection: Collection<Identified>) {}

  async read(keys: string[]): Promise<Map<string, KeyDocument>> {
    const documents = await this.collection
      .find<KeyDocument>(
        { _id: { $in: keys.map((key) => Buffer.from(key)) } },
        { projection: PROJECTION, batchSize: keys.length + 1 },
      )
      .toArray();
    return new Map(documents.map((document) => [document._id.toString(), document]));
  }

  /** The first documents in a range of ids, expired ones too. One batch holds them, so no cursor stays open. */
  summaries(range: Document, limit: number): Promise<KeySummary[]> {
    return this.collection
      .find<KeySummary>(
        { _id: range },
        { projection: SUMMARY, sort: { _id: 1 }, limit, batchSize: limit + 1 },
      )
      .toArray();
  }

  /** Writes the keys that have no document, and says which those were. */
  async create(items: { key: string; fields: Document }[]): Promise<boolean[]> {
    const { upsertedIds } = await this.writeAll(
      items.map(({ key, fields }) => creation(key, fields)),
    );
    return items.map((_, index) => index in upsertedIds);
  }

  /** Writes a whole document, unless the key has changed since `seen` was read. */
  async replace(key: string, seen: KeyDocument | undefined, fields: Document): Promise<boolean> {
    if (!seen) return (await this.write(creation(key, fields))).upsertedCount === 1;
    const filter = { _id: seen._id, version: seen.version };
    const update = [{ $replaceWith: whole(fields) }];
    return (await this.write({ filter, update })).matchedCount === 1;
  }

  /** Sets some fields, if the key is this claim's. */
  amend(key: string, claim: Claim, fields: Document): Promise<boolean> {
    const version = newToken();
    const update = [{ $set: { ...fields, version } }];
    return this.amendments.add({ key, version, filter: heldBy(key, claim), update });
  }

  async renew(key: string, claim: Claim): Promise<boolean> {
    const { lease, ttl } = claim;
    const renewal = { leaseEnd: later(lease), expiresAt: later(lease + ttl), version: newToken() };
    const { matchedCount } = await this.write({
      filter: { ...heldBy(key, claim), $expr: { $not: hasPassed('expiresAt') } },
      update: [ifMissing('record', { $mergeObjects: ['$$ROOT', renewal] })],
    });
    return matchedCount === 1;
  }

  /** Removes a claim that has left no trace: no takeover, no record and no transaction. */
  removeClaim(key: string, claim: Claim): Promise<boolean> {
    const untouched = { takeover: false, joined: false, record: { $exists: false } };
    return this.removeWhere({ ...heldBy(key, claim), ...untouched });
  }

  /** Removes a document, unless it has changed since it was read. */
  remove({ _id, version }: KeyDocument): Promise<boolean> {
    return this.removeWhere({ _id, version });
  }

  private async removeWhere(filter: Document): Promise<boolean> {
    return (await this.collection.deleteOne(filter)).deletedCount === 1;
  }

  private write({ filter, update, upsert }: Update): ReturnType<Collection['updateOne']> {
    return this.collection.updateOne(filter, update, { upsert }).catch((error: unknown) =>
      // Of two racing upserts, the server retries the loser only if the collection has no collation.
      upsert && hasCode(error, CODE.duplicateKey)
        ? this.collection.updateOne(filter, update).catch(throwWithoutDocument)
        : throwWithoutDocument(error),
    );
  }

  private writeAll(updates: Update[]): ReturnType<Collection['bulkWrite']> {
    return this.collection.bulkWrite(
      updates.map(({ filter, update, upsert }) => ({ updateOne: { filter, update, upsert } })),
      { ordered: false },
    );
  }
}

function heldBy(key: string, { token }: Claim): Document {
  return { _id: Buffer.from(key), token: Buffer.from(token) };
}

/** An upsert, since an insert cannot read the server's clock. */
function creation(key: string, fields: Document): Update {
  const update = [ifMissing('version', whole(fields))];
  return { filter: { _id: Buffer.from(key) }, update, upsert: true };
}

function whole(fields: Document): Document {
  return { _id: '$_id', version: newToken(), ...fields };
}

function ifMissing(field: string, replacement: Document): Document {
  const isMissing = { $eq: [{ $type: `$${field}` }, 'missing'] };
  return { $replaceWith: { $cond: [isMissing, replacement, '$$ROOT'] } };
}
