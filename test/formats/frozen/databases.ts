// Each server, with a way to dump and load it that does not go through the library.
import * as dynamo from '@aws-sdk/client-dynamodb';
import * as ioredis from 'ioredis';
import { MongoClient, type Db } from 'mongodb';
import mysql from 'mysql2/promise';
import { DynamoDbStore } from 'nestjs-idempotency/dynamodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import pg from 'pg';
import { dynamoDbClient, startDynalite } from '../../support/servers/dynamodb.js';
import { startMongo } from '../../support/servers/mongodb.js';
import { startMysql } from '../../support/servers/mysql.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { LOOPBACK, until, type Server } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { poolFor } from '../../support/stores.js';
import { idShape, recordShape, textShape, tokenShape, yearsTo, type Database } from './fixture.js';

async function byTable<T>(tables: string[], read: (table: string) => Promise<T>) {
  const entries = tables.toSorted().map(async (table) => [table, await read(table)] as const);
  return Object.fromEntries(await Promise.all(entries));
}

export class Redis implements Database {
  readonly name = 'redis';
  client!: ioredis.Redis;
  private server!: Server;

  async start() {
    this.server = await startRedis();
    this.client = new ioredis.Redis(this.server.port, LOOPBACK);
  }

  stop = () => this.client.quit().then(() => this.server.stop());
  newStore = () => new RedisStore(this.client);

  async dump() {
    const strings = (await this.client.keys('*')).sort().map(async (key) => ({
      key,
      value: await this.client.getBuffer(key),
      expiresAt: new Date(Date.now() + (await this.client.pttl(key))),
    }));
    return { strings: await Promise.all(strings) };
  }

  async load(rows) {
    await this.client.flushall();
    for (const { key, value, expiresAt } of rows.strings ?? []) {
      await this.client.set(key, value, 'PXAT', expiresAt.getTime());
    }
  }

  shapeOf({ key, value, expiresAt }, since) {
    const [, state, token, fingerprint, rest] = /^(.)(\S*) (\S*) (.*)$/s.exec(
      value.toString('latin1'),
    )!;
    return {
      key,
      value: [state, tokenShape(token), fingerprint, recordShape(Buffer.from(rest, 'latin1'))],
      expiresAt: yearsTo(expiresAt, since),
    };
  }
}

/** The statements that would create the table `$1`. */
const SHOW_CREATE_TABLE = `
  SELECT ARRAY[format('CREATE TABLE %s ()', id)]
    || ARRAY(SELECT concat_ws(' ', 'ALTER TABLE', id, 'ADD', attname, format_type(atttypid, atttypmod),
               'COLLATE ' || nullif(attcollation, 0)::regcollation, CASE WHEN attnotnull THEN 'NOT NULL' END)
             FROM pg_attribute WHERE attrelid = id AND attnum > 0 ORDER BY attnum)
    || ARRAY(SELECT format('ALTER TABLE %s ADD %s', id, pg_get_constraintdef(oid))
             FROM pg_constraint WHERE conrelid = id AND contype <> 'n' ORDER BY 1)
    || ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = id AND NOT indisprimary ORDER BY 1)
    || format('COMMENT ON TABLE %s IS %L', id, obj_description(id, 'pg_class')) AS statements
  FROM to_regclass($1) id`;

/** A Date would drop the microseconds. */
const TIMES_AS_TEXT = {
  getTypeParser: (type) =>
    type === pg.types.builtins.TIMESTAMPTZ ? String : pg.types.getTypeParser(type),
};

export class Postgres implements Database {
  readonly name = 'postgres';
  pool!: pg.Pool;
  private server!: Server;

  async start() {
    const { url } = (this.server = await startPostgres(['fsync=off', 'timezone=UTC']));
    this.pool = poolFor(url);
  }

  stop = () => this.pool.end().then(() => this.server.stop());
  newStore = (exports = { PostgresStore }) => new exports.PostgresStore(this.pool);

  async schema() {
    const show = async (table) => (await this.query(SHOW_CREATE_TABLE, [table]))[0].statements;
    return byTable(await this.tables(), show);
  }

  async create(schema) {
    for (const table of await this.tables()) await this.query(`DROP TABLE ${table}`);
    for (const statement of Object.values(schema).flat()) await this.query(statement);
  }

  async dump() {
    return byTable(await this.tables(), (table) => this.query(`SELECT * FROM ${table} ORDER BY 1`));
  }

  async load(rows) {
    for (const table of await this.tables()) {
      await this.query(`DELETE FROM ${table}`);
      for (const row of rows[table] ?? []) {
        const columns = Object.keys(row);
        const places = columns.map((_, index) => `$${index + 1}`);
        const insert = `INSERT INTO ${table} (${columns.join()}) VALUES (${places.join()})`;
        await this.query(insert, Object.values(row));
      }
    }
  }

  shapeOf = (row, since) => ({
    ...row,
    token: tokenShape(row.token),
    lease_end: yearsTo(row.lease_end, since),
    expires_at: yearsTo(row.expires_at, since),
    record: recordShape(row.record),
  });

  private async tables() {
    const rows = await this.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'");
    return rows.map(({ tablename }) => tablename);
  }

  private async query(text, values: unknown[] = []) {
    return (await this.pool.query({ text, values, types: TIMES_AS_TEXT })).rows;
  }
}

export class Mysql implements Database {
  readonly name = 'mysql';
  connection!: mysql.Connection;
  private pool!: mysql.Pool;
  private server!: Server;

  constructor(private readonly program: string) {}

  async start() {
    const { url } = (this.server = await startMysql(this.program));
    this.pool = mysql.createPool(url);
    this.connection = await mysql.createConnection({ uri: url, dateStrings: true });
  }

  stop = () => Promise.all([this.connection.end(), this.pool.end()]).then(() => this.server.stop());

  /** With no pruning, which could take a scenario's spacers before they are compared. */
  newStore = (exports?: { MysqlStore }) => {
    if (exports) return new exports.MysqlStore(this.pool) as MysqlStore;
    const store = new MysqlStore(this.pool);
    store['pruner'].startAfter = () => undefined;
    return store;
  };

  async schema() {
    return byTable(await this.tables(), async (table) => {
      const [{ 'Create Table': statement }] = await this.query(`SHOW CREATE TABLE ${table}`);
      // Only the defaults differ between the two servers. No column uses the character set.
      return statement.replace(/ DEFAULT (NULL|CHARSET=\w+ COLLATE=\w+)/g, '').split('\n');
    });
  }

  async create(schema) {
    for (const table of await this.tables()) await this.query(`DROP TABLE ${table}`);
    for (const lines of Object.values<string[]>(schema)) await this.query(lines.join('\n'));
  }

  async dump() {
    return byTable(await this.tables(), (table) => this.query(`SELECT * FROM ${table} ORDER BY 1`));
  }

  async load(rows) {
    for (const table of await this.tables()) {
      await this.query(`DELETE FROM ${table}`);
      for (const row of rows[table] ?? []) await this.query(`INSERT INTO ${table} SET ?`, [row]);
    }
  }

  shapeOf = (row, since) => ({
    ...row,
    id: idShape(row.id),
    token: tokenShape(row.token),
    witness: tokenShape(row.witness),
    lease_end: yearsTo(`${row.lease_end}Z`, since),
    expires_at: yearsTo(`${row.expires_at}Z`, since),
    record: recordShape(row.record),
  });

  private async tables() {
    return (await this.query('SHOW TABLES')).map((row) => row.Tables_in_app);
  }

  private async query(sql: string, values?) {
    return (await this.connection.query<mysql.RowDataPacket[]>(sql, values))[0];
  }
}

export class Mongo implements Database {
  readonly name = 'mongodb';
  private db!: Db;
  private server!: Server;

  async start() {
    const { url } = (this.server = await startMongo());
    this.db = new MongoClient(url, { promoteBuffers: true }).db();
  }

  stop = () => this.db.client.close().then(() => this.server.stop());
  newStore = (exports = { MongoStore }) => new exports.MongoStore(this.db);

  async schema() {
    return byTable(await this.collections(), (name) => this.db.collection(name).indexes());
  }

  async create(schema) {
    await this.db.dropDatabase();
    for (const [name, indexes] of Object.entries(schema)) {
      await this.db.command({ createIndexes: name, indexes });
    }
  }

  async dump() {
    const read = (name) => this.db.collection(name).find().sort('_id').toArray();
    return byTable(await this.collections(), read);
  }

  async load(rows) {
    for (const name of await this.collections()) {
      await this.db.collection(name).deleteMany();
      if (rows[name]) await this.db.collection(name).insertMany(rows[name]);
    }
  }

  shapeOf = (row, since) => ({
    ...row,
    _id: idShape(row._id),
    version: tokenShape(row.version),
    token: tokenShape(row.token),
    leaseEnd: row.leaseEnd && yearsTo(row.leaseEnd, since),
    expiresAt: yearsTo(row.expiresAt, since),
    record: recordShape(row.record),
  });

  private async collections() {
    return (await this.db.collections()).map(({ collectionName }) => collectionName);
  }
}

const TABLE = { TableName: 'idempotency_records' };

export class DynamoDb implements Database {
  readonly name = 'dynamodb';
  private client!: dynamo.DynamoDBClient;
  private server!: Server;
  private timeToLive?: dynamo.TimeToLiveSpecification;

  async start() {
    this.server = await startDynalite();
    this.client = dynamoDbClient(this.server.port);
    // dynalite has no Time to Live, so this answers for it.
    const answerTimeToLive =
      (next, { commandName }) =>
      async (request) => {
        if (!commandName.includes('TimeToLive')) return next(request);
        this.timeToLive = request.input.TimeToLiveSpecification ?? this.timeToLive;
        const TimeToLiveStatus = this.timeToLive?.Enabled ? 'ENABLED' : 'DISABLED';
        return { output: { TimeToLiveDescription: { ...this.timeToLive, TimeToLiveStatus } } };
      };
    this.client.middlewareStack.add(answerTimeToLive as never, { step: 'initialize' });
  }

  stop = () => (this.client.destroy(), this.server.stop());
  newStore = () => new DynamoDbStore(this.client);

  async schema() {
    const { KeySchema, AttributeDefinitions, BillingModeSummary } = (await this.describe())!;
    const table = { KeySchema, AttributeDefinitions, BillingMode: BillingModeSummary?.BillingMode };
    return { [TABLE.TableName]: { ...table, TimeToLiveSpecification: this.timeToLive } };
  }

  async create(schema) {
    if (await this.describe()) await this.client.send(new dynamo.DeleteTableCommand(TABLE));
    await until('the table to go', async () => !(await this.describe()));
    const table = schema[TABLE.TableName];
    this.timeToLive = table?.TimeToLiveSpecification;
    if (!table) return;
    await this.client.send(new dynamo.CreateTableCommand({ ...TABLE, ...table }));
    await until('the table', async () => (await this.describe())?.TableStatus === 'ACTIVE');
  }

  async dump() {
    const { Items = [] } = await this.client.send(new dynamo.ScanCommand(TABLE));
    return { [TABLE.TableName]: Items };
  }

  async load(rows) {
    for (const { idempotency_key } of (await this.dump())[TABLE.TableName]) {
      await this.client.send(new dynamo.DeleteItemCommand({ ...TABLE, Key: { idempotency_key } }));
    }
    for (const Item of rows[TABLE.TableName] ?? []) {
      await this.client.send(new dynamo.PutItemCommand({ ...TABLE, Item }));
    }
  }

  shapeOf = (item, since) => ({
    ...item,
    value: textShape(item.value.S, since),
    version: tokenShape(item.version.S),
    expires_at: yearsTo(item.expires_at.N * 1000, since),
  });

  private async describe() {
    const { TableNames } = await this.client.send(new dynamo.ListTablesCommand());
    if (!TableNames?.length) return undefined;
    return (await this.client.send(new dynamo.DescribeTableCommand(TABLE))).Table;
  }
}
