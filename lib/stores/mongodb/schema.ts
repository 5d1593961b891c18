import { randomBytes } from 'node:crypto';
import {
  BYTEWISE,
  CODE,
  hasCode,
  isDenied,
  openCollection,
  type BinaryIdDocument,
  type Collection,
  type Db,
  type Document,
  type IndexDescription,
} from './driver.js';

/** The TTL index. Its name also marks a collection as this store's, and gives the format's version. */
const INDEX = 'nestjs_idempotency_v1';
export const KEY_INDEX = `${INDEX}_key`;
export const DUE_INDEX = `${INDEX}_due`;
/** Seconds. A key outlives its commit by about a lease, and without the commit would look abandoned. */
const COMMIT_GRACE = 3600;

type Status = 'ready' | 'missing' | 'foreign';

interface Part {
  readonly collection: Collection<BinaryIdDocument>;
  readonly indexes: IndexDescription[];
  /** Matches the documents that the store writes there. */
  readonly shape: Document;
}

export function migrateAdvice(name: string): string {
  return `The collection ${JSON.stringify(name)} has not been set up. Call await store.migrate() at start-up, as a user with the readWrite role.`;
}

export function deniedAdvice(name: string): string {
  return `The MongoDB user may not use the collection ${JSON.stringify(name)}. Grant it the readWrite role.`;
}

function foreignAdvice(name: string): string {
  return (
    `The collection ${JSON.stringify(name)} holds documents or indexes that are not MongoStore's. ` +
    'Give the store another name with its collection option.'
  );
}

/** Sets up the store's collections, and finds what is wrong with them. */
export class MongoSchema {
  /** What every app needs. */
  private readonly parts: Part[];
  private readonly outbox: Part;

  constructor(db: Db, keys: string, commits: string, outbox: string) {
    const expiring = (name: string, expireAfterSeconds: number): Part => ({
      collection: openCollection(db, name),
      indexes: [{ name: INDEX, key: { expiresAt: 1 }, expireAfterSeconds }],
      shape: {
        expiresAt: { $type: 'date' },
        $or: [{ token: { $type: 'binData' } }, { record: { $type: 'binData' } }],
      },
    });
    this.parts = [expiring(keys, 0), expiring(commits, COMMIT_GRACE)];
    this.outbox = {
      collection: openCollection(db, outbox),
      indexes: [
        { name: KEY_INDEX, key: { key: 1, id: 1 }, collation: BYTEWISE },
        { name: DUE_INDEX, key: { name: 1, dueAt: 1 }, collation: BYTEWISE },
      ],
      shape: { dueAt: { $type: 'date' }, data: { $type: 'binData' } },
    };
  }

  async migrate(): Promise<void> {
    const missing: Part[] = [];
    for (const part of this.parts) {
      const status = await readStatus(part);
      // The TTL index would delete the owner's documents.
      if (status === 'foreign') throw new Error(foreignAdvice(part.collection.collectionName));
      if (status === 'missing') missing.push(part);
    }
    for (const part of missing) await setUp(part);
    // Only an app with follow-ups needs this one, and the outbox tells that app what is wrong.
    try {
      if ((await readStatus(this.outbox)) === 'missing') await setUp(this.outbox);
    } catch (error) {
      if (!isDenied(error)) throw error;
    }
  }

  async findFaults(): Promise<string[]> {
    for (const part of this.parts) {
      const warning = await findFault(part);
      if (warning) return [warning];
    }
    return [];
  }

  findOutboxFault(): Promise<string | undefined> {
    return findSetUpFault(this.outbox).catch((error: unknown) => {
      if (!isDenied(error)) throw error;
      return deniedAdvice(this.outbox.collection.collectionName);
    });
  }
}

async function setUp({ collection, indexes }: Part): Promise<void> {
  await collection.createIndexes(indexes);
}

async function findFault(part: Part): Promise<string | undefined> {
  const { collection } = part;
  try {
    const advice = await findSetUpFault(part);
    if (advice) return advice;
    const trial = { _id: randomBytes(16) };
    await collection.findOne(trial);
    await collection.updateOne(trial, [{ $set: { expiresAt: '$$NOW' } }], { upsert: true });
    await collection.deleteOne(trial);
    return undefined;
  } catch (error) {
    if (!isDenied(error)) throw error;
    return deniedAdvice(collection.collectionName);
  }
}

async function findSetUpFault(part: Part): Promise<string | undefined> {
  const name = part.collection.collectionName;
  const status = await readStatus(part);
  if (status === 'ready') return undefined;
  return status === 'foreign' ? foreignAdvice(name) : migrateAdvice(name);
}

async function readStatus({ collection, indexes, shape }: Part): Promise<Status> {
  let found: (string | undefined)[];
  try {
    found = (await collection.indexes()).map(({ name }) => name);
  } catch (error) {
    if (hasCode(error, CODE.namespaceNotFound)) return 'missing';
    if (hasCode(error, CODE.isView)) return 'foreign';
    throw error;
  }
  const ours = indexes.map(({ name }) => name);
  if (ours.every((name) => found.includes(name))) return 'ready';
  if (found.some((name) => name !== '_id_' && !ours.includes(name))) return 'foreign';
  // The store may have been used before its first `migrate()`.
  const stranger = await collection.findOne(
    { $nor: [{ _id: { $type: 'binData' }, ...shape }] },
    { projection: { _id: 1 }, readConcern: { level: 'local' } },
  );
  return stranger ? 'foreign' : 'missing';
}
