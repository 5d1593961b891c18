import { randomBytes } from 'node:crypto';
import {
  CODE,
  hasCode,
  openCollection,
  type BinaryIdDocument,
  type Collection,
  type Db,
} from './driver.js';

/** The TTL index. Its name also marks a collection as this store's, and gives the format's version. */
const INDEX = 'nestjs_idempotency_v1';
/** Seconds. A key outlives its commit by about a lease, and without the commit would look abandoned. */
const COMMIT_GRACE = 3600;

type Status = 'ready' | 'missing' | 'foreign';

export function migrateAdvice(name: string): string {
  return `The collection ${JSON.stringify(name)} has not been set up. Call await store.migrate() at start-up.`;
}

function foreignAdvice(name: string): string {
  return (
    `The collection ${JSON.stringify(name)} holds documents or indexes that are not MongoStore's. ` +
    'Give the store another name with its collection option.'
  );
}

/** Sets up the store's two collections, and finds what is wrong with them. */
export class MongoSchema {
  private readonly collections: {
    collection: Collection<BinaryIdDocument>;
    expireAfterSeconds: number;
  }[];

  constructor(db: Db, keys: string, commits: string) {
    // `migrate()` sets up each of these that lacks its index, so a later release adds one by appending it.
    this.collections = [
      { collection: openCollection(db, keys), expireAfterSeconds: 0 },
      { collection: openCollection(db, commits), expireAfterSeconds: COMMIT_GRACE },
    ];
  }

  async migrate(): Promise<void> {
    const missing: typeof this.collections = [];
    for (const part of this.collections) {
      const status = await readStatus(part.collection);
      // The TTL index would delete the owner's documents.
      if (status === 'foreign') throw new Error(foreignAdvice(part.collection.collectionName));
      if (status === 'missing') missing.push(part);
    }
    for (const { collection, expireAfterSeconds } of missing) {
      await collection.createIndex({ expiresAt: 1 }, { name: INDEX, expireAfterSeconds });
    }
  }

  async findFaults(): Promise<string[]> {
    for (const { collection } of this.collections) {
      const warning = await findFault(collection);
      if (warning) return [warning];
    }
    return [];
  }
}

async function findFault(collection: Collection<BinaryIdDocument>): Promise<string | undefined> {
  const name = collection.collectionName;
  try {
    const status = await readStatus(collection);
    if (status !== 'ready') return status === 'foreign' ? foreignAdvice(name) : migrateAdvice(name);
    const trial = { _id: randomBytes(16) };
    await collection.findOne(trial);
    await collection.updateOne(trial, [{ $set: { expiresAt: '$$NOW' } }], { upsert: true });
    await collection.deleteOne(trial);
    return undefined;
  } catch (error) {
    // An outage is reported by the claims.
    if (!hasCode(error, CODE.unauthorized)) return undefined;
    return `The MongoDB user may not use the collection ${JSON.stringify(name)}. Grant it the readWrite role.`;
  }
}

async function readStatus(collection: Collection<BinaryIdDocument>): Promise<Status> {
  const indexes = await collection.indexes().catch((error: unknown) => {
    if (hasCode(error, CODE.namespaceNotFound)) return [];
    throw error;
  });
  if (indexes.some(({ name }) => name === INDEX)) return 'ready';
  if (indexes.some(({ name }) => name !== '_id_')) return 'foreign';
  // The store may have been used before its first `migrate()`.
  const ours = { _id: { $type: 'binData' }, expiresAt: { $type: 'date' } } as const;
  const stranger = await collection.findOne(
    {
      $nor: [{ ...ours, $or: [{ token: { $type: 'binData' } }, { record: { $type: 'binData' } }] }],
    },
    { projection: { _id: 1 }, readConcern: { level: 'local' } },
  );
  return stranger ? 'foreign' : 'missing';
}
