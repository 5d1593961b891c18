import { readFileSync, writeFileSync } from 'node:fs';
import type { IdempotencyStore } from 'nestjs-idempotency';

/** Rows by table, as the driver gives them. */
export type Rows = Record<string, object[]>;

/** What it takes to create each table. */
export type Schema = Record<string, unknown>;

/** A store's data, reached with the bare driver and never through the library. */
export interface Database {
  /** The name of its fixture. */
  readonly name: string;
  start?(): Promise<void>;
  stop?(): Promise<unknown>;
  /** `exports` are those of another release's entry point for this database. */
  newStore(exports?): IdempotencyStore & { migrate?(): Promise<void> };
  schema?(): Promise<Schema>;
  /** Replaces all tables with these. */
  create?(schema: Schema): Promise<void>;
  dump(): Promise<Rows>;
  /** Replaces all rows with these. */
  load(rows: Rows): Promise<void>;
  /** A row without what differs from one run to the next. Its times count from `since`. */
  shapeOf(row, since: Date): object;
}

export interface Fixture {
  recordedAt: Date;
  schema?: Schema;
  scenarios: Record<string, Rows>;
}

export function readFixture(folder: string, name: string): Fixture {
  return JSON.parse(readFileSync(`${folder}/${name}.json`, 'utf8'), (_, value) => {
    if (value?.$bytes !== undefined) return Buffer.from(value.$bytes, 'latin1');
    return value?.$date === undefined ? value : new Date(value.$date);
  });
}

/** Throws if the file exists. */
export function writeFixture(folder: string, name: string, fixture: Fixture) {
  function tag(this: object, field: string, json: unknown) {
    const value = this[field];
    if (Buffer.isBuffer(value)) return { $bytes: value.toString('latin1') };
    return typeof value?.getTime === 'function' ? { $date: json } : json;
  }
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, '0')}`;
  const text = JSON.stringify(fixture, tag, 2)
    .replace(/\{\n\s*("(?:\$bytes|\$date|S|N)": ".*")\n\s*\}/g, '{ $1 }')
    .replace(/[^\n -~]/g, escape);
  writeFileSync(`${folder}/${name}.json`, `${text}\n`, { flag: 'wx' });
}

const STEP = 20 * 60_000;
const YEAR = 365 * 24 * 3_600_000;

/** To the nearest 20 minutes, which hides how long a run takes, and shows a wrong time zone. */
export function yearsTo(time: Date | string | number, since: Date) {
  const steps = Math.round((new Date(time).getTime() - since.getTime()) / STEP);
  return Math.max(0, (steps * STEP) / YEAR);
}

/** An empty token has a meaning, so it stays empty. */
export const tokenShape = (token: Buffer | string | null) =>
  token && String(token).replace(/^[\w-]+$/, 'random');

/** The id of MySQL's spacer and that of MongoDB's commit end in a token. */
export const idShape = (id: Buffer) => String(id).replace(/(?<=[ \x7f])[\w-]+$/, 'random');

/** The context under a shortened key names its call and its owner. Every release passes over a context that it does not know. */
function withoutCallKey(record: Buffer) {
  const [head = ''] =
    /^\{"context-of-call\.[kw][\w.-]*":\[\]\}/.exec(record.toString('latin1', 9)) ?? [];
  if (!head) return record;
  return Buffer.concat([record.subarray(0, 5), Buffer.alloc(4), record.subarray(9 + head.length)]);
}

export function recordShape(stored?: Buffer | null) {
  const record = stored && withoutCallKey(stored);
  if (!record) return record;
  const text = record.toString('latin1');
  if (text.startsWith('\x01\x03')) return 'sealed';
  // A step's name may be written through the codec or in a header. Every version reads both.
  const name = ['charge', 'email'].find((step) => text === `\x01\x01\0\0\0\0\0\0\0"${step}"`);
  if (!name) return text;
  const header = JSON.stringify({ step: name });
  return `\x01\x01\x20\0\0\0\0\0${String.fromCharCode(header.length)}${header}`;
}

/** Of the JSON that keyValueStore, compareAndSetStore and DynamoDbStore keep. */
export function textShape(text: string, since: Date) {
  const { token, leaseEnd, expiresAt, record, ...rest } = JSON.parse(text);
  return {
    ...rest,
    token: tokenShape(token),
    leaseEnd: yearsTo(leaseEnd, since),
    expiresAt: yearsTo(expiresAt, since),
    record: recordShape(record && Buffer.from(record, 'base64')),
  };
}
