import {
  NoOutboxError,
  type ListedRow,
  type Outbox,
  type OutboxRow,
  type RowChange,
  type RowVersion,
} from '../../follow-ups/outbox.js';
import { batched, type BatchItem } from '../batcher.js';
import {
  BYTEWISE,
  CODE,
  hasCode,
  ifMissing,
  isDenied,
  isOutage,
  later,
  openCollection,
  throwWithoutDocument,
  timeUntil,
  type BinaryIdDocument,
  type ClientSession,
  type Collection,
  type Db,
  type Document,
} from './driver.js';
import { deniedAdvice, DUE_INDEX, KEY_INDEX, type MongoSchema } from './schema.js';

type RowId = Pick<RowVersion, 'key' | 'id'>;

const PAGE_ROWS = 500;
/** So that one reply holds the whole answer, up to the server's limit of 16 MiB. */
const BATCH_SIZE = 1_000_000;

const LISTED = { _id: 0, key: 1, id: 1, version: 1, name: 1, state: 1, dueIn: timeUntil('dueAt') };

/** With a hint, the server refuses to write to a collection that is not set up. */
const BY_KEY = { hint: KEY_INDEX, collation: BYTEWISE };

/** The collection of follow-ups. */
export class MongoOutbox implements Outbox {
  private readonly collection: Collection<BinaryIdDocument>;
  private readonly readBatched = batched((items: BatchItem[]) => this.readAll(items), {
    isOutage: (error) => error instanceof NoOutboxError || isOutage(error),
  });
  private isSetUp = false;

  constructor(
    private readonly db: Db,
    private readonly name: string,
    private readonly schema: MongoSchema,
  ) {
    this.collection = openCollection(db, name);
  }

  insert(row: OutboxRow): Promise<boolean> {
    const { filter, update, ...options } = insertion(row);
    return this.use(() =>
      this.collection.updateOne(filter, update, options).then(
        ({ upsertedCount }) => upsertedCount === 1,
        (error: unknown) => {
          // The loser of two racing upserts.
          if (hasCode(error, CODE.duplicateKey)) return false;
          throw error;
        },
      ),
    );
  }

  /** `theirs` is the database on the session's own client. */
  async insertIn(session: ClientSession, theirs: Db, rows: readonly OutboxRow[]): Promise<void> {
    const operations = rows.map((row) => ({ updateOne: insertion(row) }));
    await this.use(() => openCollection(theirs, this.name).bulkWrite(operations, { session }));
  }

  async update(seen: RowVersion, change: RowChange): Promise<boolean> {
    const { matchedCount } = await this.use(() =>
      this.collection.updateOne(unchanged(seen), [{ $set: toFields(change) }], BY_KEY),
    );
    return matchedCount === 1;
  }

  async remove(seen: RowVersion): Promise<boolean> {
    const { deletedCount } = await this.use(() =>
      this.collection.deleteOne(unchanged(seen), BY_KEY),
    );
    return deletedCount === 1;
  }

  read(key: string): Promise<OutboxRow[]> {
    return this.readBatched({ key });
  }

  due(names: readonly string[], limit: number): Promise<ListedRow[]> {
    return this.use(async () => {
      // Not every version of the server can bound an index scan by `$$NOW`.
      const { localTime } = (await this.db.command({ hello: 1 })) as { localTime: Date };
      const [first, ...others] = names.map((name) => [
        { $match: { name, dueAt: { $lte: localTime } } },
        { $sort: { dueAt: 1 } },
        { $limit: limit },
        { $project: LISTED },
      ]);
      if (!first) return [];
      const unions = others.map((pipeline) => ({ $unionWith: { coll: this.name, pipeline } }));
      const options = { hint: DUE_INDEX, collation: BYTEWISE, batchSize: BATCH_SIZE };
      return this.collection.aggregate<ListedRow>([...first, ...unions], options).toArray();
    });
  }

  async names(): Promise<string[]> {
    const options = { collation: BYTEWISE };
    return (await this.use(() => this.collection.distinct('name', {}, options))) as string[];
  }

  page(after?: RowId): Promise<ListedRow[]> {
    const filter = after && {
      key: { $gte: after.key },
      $nor: [{ key: after.key, id: { $lte: after.id } }],
    };
    return this.find(filter ?? {}, { projection: LISTED, limit: PAGE_ROWS });
  }

  private async readAll(items: BatchItem[]): Promise<OutboxRow[][]> {
    const keys = items.map(({ key }) => key);
    const projection = { ...LISTED, data: 1 };
    const rows = await this.find<OutboxRow>({ key: { $in: keys } }, { projection });
    return keys.map((key) => rows.filter((row) => row.key === key));
  }

  private find<Row extends ListedRow>(filter: Document, options: Document): Promise<Row[]> {
    return this.use(() =>
      this.collection
        .find<Row>(filter, { ...BY_KEY, ...options, batchSize: BATCH_SIZE })
        .sort({ key: 1, id: 1 })
        .toArray(),
    );
  }

  /** MongoDB reads a missing collection as an empty one, so this looks at it until it has been set up. */
  private async use<T>(operation: () => Promise<T>): Promise<T> {
    if (!this.isSetUp) await this.requireSetUp();
    try {
      return await operation();
    } catch (error) {
      if (isDenied(error)) throw new NoOutboxError(deniedAdvice(this.name));
      // The hinted index may have been dropped.
      if (hasCode(error, CODE.badValue)) await this.requireSetUp();
      return throwWithoutDocument(error);
    }
  }

  private async requireSetUp(): Promise<void> {
    const advice = await this.schema.findOutboxFault();
    this.isSetUp = advice === undefined;
    if (advice) throw new NoOutboxError(advice);
  }
}

/** It is an upsert, since an insert cannot read the server's clock. It leaves an existing row alone. */
function insertion(row: OutboxRow): { filter: Document; update: Document[]; upsert: true } {
  const update = [ifMissing('version', { $mergeObjects: ['$$ROOT', toFields(row)] })];
  return { filter: identify(row), update, upsert: true, ...BY_KEY };
}

function identify({ key, id }: RowId): Document {
  return { _id: Buffer.from(`${key} ${id}`), key, id };
}

function unchanged(seen: RowVersion): Document {
  return { ...identify(seen), version: seen.version };
}

function toFields({ version, name, state, dueIn, data }: RowChange): Document {
  return {
    version: { $literal: version },
    name: { $literal: name },
    state: { $literal: state },
    ...(dueIn !== undefined && { dueAt: later(dueIn) }),
    ...(data && { data }),
  };
}
