/* eslint-disable no-restricted-imports -- Types only, and the public declarations name none of them. */
import type { Collection, CollectionOptions, Db, Document } from 'mongodb';

export type {
  ClientSession,
  Collection,
  Db,
  Document,
  IndexDescription,
  TransactionOptions,
} from 'mongodb';

/** Bytes, because MongoDB compares text by the collection's collation, which may ignore case. */
export interface BinaryIdDocument extends Document {
  _id: Buffer;
}

export const CODE = {
  badValue: 2,
  unauthorized: 13,
  namespaceNotFound: 26,
  writeConflict: 112,
  isView: 166,
  noSuchTransaction: 251,
  atlasRefusal: 8000,
  duplicateKey: 11000,
} as const;

/** Compares text by its bytes, whatever the collection's collation. */
export const BYTEWISE = { locale: 'simple' };

/** Everything that would otherwise come from the app's client, and that the store depends on. */
const OPTIONS: CollectionOptions = {
  readPreference: 'primary',
  readConcern: { level: 'majority' },
  writeConcern: { w: 'majority' },
  raw: false,
  fieldsAsRaw: {},
  promoteBuffers: true,
  promoteValues: true,
  ignoreUndefined: true,
};

export function openCollection(db: Db, name: string): Collection<BinaryIdDocument> {
  return db.collection(name, OPTIONS);
}

/** A time by the server's clock. */
export function later(milliseconds: number): Document {
  return { $add: ['$$NOW', milliseconds] };
}

export function hasPassed(field: string): Document {
  return { $lte: [`$${field}`, '$$NOW'] };
}

/** Milliseconds. A double, since the app's client may read a long as an object or a bigint. */
export function timeUntil(field: string): Document {
  return { $toDouble: { $subtract: [`$${field}`, '$$NOW'] } };
}

export function ifMissing(field: string, replacement: Document): Document {
  const isMissing = { $eq: [{ $type: `$${field}` }, 'missing'] };
  return { $replaceWith: { $cond: [isMissing, replacement, '$$ROOT'] } };
}

export function hasCode(error: unknown, ...codes: number[]): boolean {
  return codes.includes((Object(error) as { code: number }).code);
}

export function isDenied(error: unknown): boolean {
  return hasCode(error, CODE.unauthorized, CODE.atlasRefusal);
}

/** Whether the server or the network has failed a whole batch, and not one document of it. */
export function isOutage(error: unknown): boolean {
  const { name = '', writeErrors = [] } = Object(error) as { name?: string; writeErrors?: [] };
  return /^Mongo(?!InvalidArgument)/.test(name) && writeErrors.length === 0;
}

/** The server quotes what it refuses: for a validator, for a unique index, and to a user who may not write. */
export function throwWithoutDocument(error: unknown): never {
  const fields = Object(error) as Record<string, unknown>;
  for (const name of ['errInfo', 'errorResponse', 'keyValue', 'result']) delete fields[name];
  if (Array.isArray(fields.writeErrors)) {
    fields.writeErrors = fields.writeErrors.map(({ code }: { code: number }) => ({ code }));
  }
  if (hasCode(error, CODE.duplicateKey, CODE.unauthorized)) {
    for (const name of ['message', 'stack']) {
      fields[name] = String(fields[name]).replace(/ dup key: .*|, updates: .*/, '');
    }
  }
  throw error;
}
