import { randomBytes, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import {
  CreateTableCommand,
  GetItemCommand,
  PutItemCommand,
  type AttributeValue,
} from '@aws-sdk/client-dynamodb';
import { beforeAll, describe, expect, it, jest } from '@jest/globals';
import { NestFactory } from '@nestjs/core';
import { IdempotencyService } from 'nestjs-idempotency';
import { DynamoDbStore, type DynamoDbClient } from 'nestjs-idempotency/dynamodb';
import { idempotencyOn } from '../../docs/snippets/dynamodb.js';
import { expectRefusal, expectReplay, startContext, startRoute } from '../support/apps.js';
import { brokenCases, claimOf } from '../support/store-contract.js';
import { fill, listingOf, onCallMethodsOf } from '../support/listing.js';
import { dynamoDbClient, startDynalite } from '../support/servers/dynamodb.js';
import { until } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { afterTest, failureOf, gate, logged, logger, warningsOf } from '../support/tools.js';
import { endToEndCases } from './end-to-end.js';

const HOUR = 3_600_000;
const RECORD = Buffer.from('result');
const awsError = (name: string) => Promise.reject(Object.assign(new Error(name), { name }));

let port: number;
beforeAll(async () => void ({ port } = await startDynalite()), 60_000);

/** dynalite has no Time to Live, so these answer for it. Like DynamoDB, they refuse a second update. */
const ttlAttributes = new Map<string, string>();
const TIME_TO_LIVE = {
  DescribeTimeToLive: ({ TableName }) => ({
    TimeToLiveDescription: {
      TimeToLiveStatus: ttlAttributes.has(TableName) ? 'ENABLED' : 'DISABLED',
      AttributeName: ttlAttributes.get(TableName),
    },
  }),
  UpdateTimeToLive: ({ TableName, TimeToLiveSpecification: { Enabled, AttributeName } }) =>
    ttlAttributes.has(TableName) || !Enabled
      ? awsError('ValidationException')
      : void ttlAttributes.set(TableName, AttributeName),
};

/** A client of dynalite. `standIns` answer in its place by action, and are given a way to ask it. */
function connect(standIns = {}, at = port) {
  const client = dynamoDbClient(at);
  afterTest(() => client.destroy());
  client.middlewareStack.add(
    (next, { commandName }) =>
      async (request) => {
        const action = commandName!.replace(/Command$/, '');
        const standIn = standIns[action] ?? TIME_TO_LIVE[action];
        if (!standIn) return next(request);
        const ask = async () => (await next(request)).output;
        return { output: { $metadata: {}, ...(await standIn(request.input, ask)) }, response: {} };
      },
    { step: 'initialize' },
  );
  return client;
}

function newTable() {
  const table = `t-${randomUUID()}`;
  const storeWith = (standIns = {}, at = port) =>
    new DynamoDbStore(connect(standIns, at), { table });
  const itemAt = async (key: string) =>
    (
      await connect().send(
        new GetItemCommand({ TableName: table, Key: { idempotency_key: { S: key } } }),
      )
    ).Item;
  return { table, storeWith, itemAt, store: storeWith() };
}

async function migrated() {
  const made = newTable();
  await made.store.migrate();
  return made;
}

it('keeps the contract', async () => {
  const { store, storeWith } = await migrated();
  expect(await brokenCases(store, storeWith(), 2000)).toEqual([]);
});

describe('from end to end', () => endToEndCases(async () => (await migrated()).store));

it("runs the docs' set-up, with no warning", async () => {
  const app = await NestFactory.createApplicationContext(idempotencyOn(connect()), { logger });
  afterTest(() => app.close());
  let runs = 0;
  const pay = () =>
    app.get(IdempotencyService).execute('key', () => ++runs, { process: 'default' });
  expect({ first: await pay(), retry: await pay(), warnings: logged('warn') }).toEqual({
    first: 1,
    retry: 1,
    warnings: [],
  });
});

describe('items', () => {
  it('are always read consistently', async () => {
    const consistent = new Set();
    const store = (await migrated()).storeWith({
      GetItem: ({ ConsistentRead }, ask) => (consistent.add(ConsistentRead), ask()),
    });
    await store.claim('key', claimOf('a'));
    await store.get('key');
    expect([...consistent]).toEqual([true]);
  });

  it('have the documented format, with an expiry in seconds that is never early', async () => {
    const { store, itemAt } = await migrated();
    await store.complete('key', claimOf('a'), RECORD);
    const item = await itemAt('key');
    const slot = JSON.parse(item!.value.S!);
    expect({ item, slot }).toEqual({
      item: {
        idempotency_key: { S: 'key' },
        value: { S: expect.any(String) },
        version: { S: expect.any(String) },
        expires_at: { N: expect.stringMatching(/^\d{10}$/) },
      },
      slot: {
        version: 1,
        token: 'a',
        fingerprint: '',
        takeover: false,
        leaseEnd: 0,
        expiresAt: expect.any(Number),
        record: RECORD.toString('base64'),
      },
    });
    expect(Number(item!.expires_at.N) * 1000).toBeGreaterThanOrEqual(slot.expiresAt);
  });

  it('expire before DynamoDB deletes them', async () => {
    const { store, itemAt } = await migrated();
    await store.complete('key', claimOf('a', { ttl: 1 }), RECORD);
    await until('the key to expire', async () => !(await store.get('key')));
    expect({ item: await itemAt('key'), found: await store.claim('key', claimOf('b')) }).toEqual({
      item: expect.anything(),
      found: { state: 'acquired', takeover: false },
    });
  });

  it.each<Record<string, AttributeValue>>([
    {},
    { value: { N: '1' }, version: { N: '1' } },
    { value: { S: 'secret' }, version: { S: 'v' } },
  ])('that are foreign, such as %j, are errors until they are deleted', async (attributes) => {
    const { store, table, itemAt } = await migrated();
    const Item = { idempotency_key: { S: 'key' }, ...attributes };
    await connect().send(new PutItemCommand({ TableName: table, Item }));
    const { code } = await failureOf(store.claim('key', claimOf('a')));
    expect({ code, deleted: await store.delete('key'), left: await itemAt('key') }).toEqual({
      code: 'IDEMPOTENCY_RECORD_UNREADABLE',
      deleted: true,
    });
  });

  it('get a new version after a removal, so a renewal that was held up cannot act', async () => {
    const { store, storeWith } = await migrated();
    const held = gate();
    await store.claim('key', claimOf('first'));
    const renewal = storeWith({ PutItem: (_, ask) => held.pass().then(ask) }).renew(
      'key',
      claimOf('first'),
    );
    await held.reached;
    await store.release('key', claimOf('first'));
    await store.claim('key', claimOf('next'));
    held.open();
    expect({ first: await renewal, next: await store.renew('key', claimOf('next')) }).toEqual({
      first: false,
      next: true,
    });
  });
});

describe('a listing', () => {
  it('reads consistent pages of a limited size, and leaves out foreign and expired items', async () => {
    const { store, storeWith, table } = await migrated();
    const written = await fill(store, 5);
    await store.complete('expired', claimOf('a', { ttl: 1 }), RECORD);
    await until('the key to expire', async () => !(await store.get('expired')));
    const Item = { idempotency_key: { S: 'foreign' } };
    await connect().send(new PutItemCommand({ TableName: table, Item }));

    const asked = new Set<string>();
    const inPagesOfTwo = storeWith({
      Scan: (input, ask) => {
        asked.add(`consistent: ${input.ConsistentRead}, limit: ${input.Limit}`);
        input.Limit = 2;
        return ask();
      },
    });
    const { keys, pages } = await listingOf(inPagesOfTwo);
    expect({ methods: onCallMethodsOf(store), keys, pages, asked: [...asked] }).toEqual({
      methods: ['deleteIf', 'replaceRecord', 'timeLeft', 'list'],
      keys: written,
      pages: 4,
      asked: ['consistent: true, limit: 500'],
    });
  });

  it('names the right that it lacks', async () => {
    const store = newTable().storeWith({ Scan: () => awsError('AccessDeniedException') });
    expect(await failureOf(listingOf(store))).toMatchObject({
      code: 'IDEMPOTENCY_MISUSE',
      message: expect.stringContaining('dynamodb:Scan'),
    });
  });
});

it('runs the work once when the SDK repeats writes whose replies were lost', async () => {
  const { storeWith } = await migrated();
  const proxy = await startProxy(port);
  afterTest(() => proxy.close());
  const lost = new Set<string>();
  proxy.dropsReply = (request) => {
    const [version] = /"version":\{"S":"[\w-]{12}"/.exec(request.toString()) ?? [];
    const isFirstTry = request.includes('default:key') && !!version && !lost.has(version);
    return isFirstTry && !!lost.add(version);
  };
  const { service } = await startContext({
    module: { store: storeWith({}, proxy.port), storeTimeout: '20s' },
  });
  let runs = 0;
  const pay = () =>
    service.execute('key', ({ takeover }) => ({ run: ++runs, takeover }), { process: 'default' });
  expect({ first: await pay(), retry: await pay(), lost: lost.size }).toEqual({
    first: { run: 1, takeover: false },
    retry: { run: 1, takeover: false },
    lost: 2,
  });
});

it('gives up connections that have fallen silent, though they fill the pool of a default client', async () => {
  const { storeWith } = await migrated();
  const proxy = await startProxy(port);
  afterTest(() => proxy.close());
  const store = storeWith({}, proxy.port);
  const fillPool = () => Promise.allSettled(Array.from({ length: 50 }, () => store.get('key')));
  await fillPool();
  proxy.silenceOpenConnections();
  // A page of a listing has longer. This one is held until the other requests have been aborted.
  const aborted = fillPool();
  const slow = storeWith({ Scan: (_input, ask) => aborted.then(() => sleep(100)).then(ask) });
  const listing = listingOf(slow);
  const outcomes = (await aborted).map((outcome) => 'reason' in outcome && outcome.reason.message);
  expect((await listing).keys).toEqual([]);
  expect({ outcomes, claim: await store.claim('key', claimOf('a')) }).toEqual({
    outcomes: expect.arrayContaining([expect.stringContaining('within 5000 ms')]),
    claim: { state: 'acquired', takeover: false },
  });
}, 30_000);

it('keeps the result out of the error when DynamoDB refuses a write', async () => {
  const { store } = await migrated();
  const record = Buffer.from('card 4242'.repeat(50_000));
  const error = inspect(await failureOf(store.complete('key', claimOf('a'), record)), { depth: 9 });
  expect(error).toContain('ValidationException');
  expect(error).not.toContain(record.toString('base64', 0, 9));
});

describe('an instance whose clock is wrong', () => {
  async function withClockOff<T>(skew: number, action: () => Promise<T>) {
    const realNow = Date.now;
    const now = jest.spyOn(Date, 'now').mockImplementation(() => realNow() + skew);
    return action().finally(() => now.mockRestore());
  }

  it.each([HOUR, -HOUR])(
    'by %d ms neither takes over live work nor has its own taken',
    async (skew) => {
      const { store, storeWith } = await migrated();
      const skewed = storeWith();
      await store.claim('theirs', claimOf('a'));
      const theirs = await withClockOff(skew, () => skewed.claim('theirs', claimOf('b')));
      await withClockOff(skew, () => skewed.claim('own', claimOf('c')));
      const own = await store.claim('own', claimOf('d'));
      expect({ theirs: theirs.state, own: own.state }).toEqual({
        theirs: 'running',
        own: 'running',
      });
    },
  );
});

describe('a large result', () => {
  it('of maxRecordSize fits in an item beside the longest key', async () => {
    const { store } = await migrated();
    const [key, record] = ['k'.repeat(200), randomBytes(store.maxRecordSize)];
    await store.complete(key, claimOf('a', { fingerprint: 'f'.repeat(200) }), record);
    const found = await store.get(key);
    expect({ isSame: found?.state === 'completed' && found.record.equals(record) }).toEqual({
      isSame: true,
    });
  });

  it.each([
    { name: 'a plain response', header: 1, encryption: undefined },
    { name: 'large headers', header: 12_000, encryption: undefined },
    {
      name: 'large headers and encryption',
      header: 12_000,
      encryption: { keys: [randomBytes(32)] },
    },
  ])(
    'with $name replays up to the limit, and one byte more is done but not kept',
    async ({ header, encryption }) => {
      const { store } = await migrated();
      const complete = jest.spyOn(store, 'complete');
      const app = await startRoute(
        'Express',
        ({ req, raw }) =>
          void raw.setHeader('x-large', 'h'.repeat(header)).end('b'.repeat(req.body.size)),
        { ownsResponse: true, module: { store, encryption, storeTimeout: '20s' } },
      );
      const send = (size: number) => app.send({ key: `size-${size}`, body: { size } });
      const lastRecordSize = () => complete.mock.lastCall![2].length;
      await send(100_000);
      const largest = 100_000 + store.maxRecordSize - lastRecordSize();

      expectReplay(await send(largest), await send(largest));
      expect(lastRecordSize()).toBe(store.maxRecordSize);

      const { status, bytes } = await send(largest + 1);
      expectRefusal(await send(largest + 1), 410, 'RESULT_UNAVAILABLE');
      expect({ status, size: bytes.length, runs: app.runs, errors: logged('error') }).toEqual({
        status: 200,
        size: largest + 1,
        runs: 3,
        errors: [],
      });
    },
  );
});

describe('migrate()', () => {
  it('may be run by many instances at once, and again, and turns on Time to Live', async () => {
    const { table, store, storeWith } = newTable();
    await Promise.all(Array.from({ length: 5 }, () => storeWith().migrate()));
    await store.claim('key', claimOf('a'));
    await storeWith({
      CreateTable: () => awsError('Unexpected'),
      UpdateTimeToLive: () => awsError('Unexpected'),
    }).migrate();
    expect({
      ttl: ttlAttributes.get(table),
      found: await store.get('key'),
      warnings: await warningsOf(store),
    }).toMatchObject({
      ttl: 'expires_at',
      found: { state: 'running' },
      warnings: [],
    });
  });

  it('waits for a new table that is still described as missing', async () => {
    let asked = 0;
    const store = newTable().storeWith({
      DescribeTable: (_, ask) => (++asked <= 2 ? awsError('ResourceNotFoundException') : ask()),
    });
    await store.migrate();
    expect(await store.get('key')).toBeUndefined();
  });

  it.each<Record<string, 'S' | 'N'>>([
    { id: 'S' },
    { idempotency_key: 'N' },
    { idempotency_key: 'S', sort: 'S' },
  ])('refuses by name a table with the key %j, and leaves it alone', async (key) => {
    const { table, store } = newTable();
    const parts = Object.entries(key);
    await connect().send(
      new CreateTableCommand({
        TableName: table,
        BillingMode: 'PAY_PER_REQUEST',
        KeySchema: parts.map(([AttributeName], index) => ({
          AttributeName,
          KeyType: index ? 'RANGE' : 'HASH',
        })),
        AttributeDefinitions: parts.map(([AttributeName, AttributeType]) => ({
          AttributeName,
          AttributeType,
        })),
      }),
    );
    const { message } = await failureOf(store.migrate());
    expect({ message, ttl: ttlAttributes.get(table), warnings: await warningsOf(store) }).toEqual({
      message: expect.stringContaining(`"${table}" belongs to something else`),
      warnings: [message],
    });
  });

  it('refuses a Time to Live on another attribute', async () => {
    const { table, store } = newTable();
    ttlAttributes.set(table, 'ttl');
    const { message } = await failureOf(store.migrate());
    expect({ message, warnings: await warningsOf(store) }).toEqual({
      message: expect.stringContaining('on the attribute "ttl"'),
      warnings: [message],
    });
  });

  it('fails if it may not turn on Time to Live, which the check then finds off', async () => {
    const store = newTable().storeWith({
      UpdateTimeToLive: () => awsError('AccessDeniedException'),
    });
    const { message } = await failureOf(store.migrate());
    expect({ message, warnings: await warningsOf(store) }).toEqual({
      message: expect.stringMatching(/Time to Live.*AccessDeniedException/),
      warnings: [expect.stringContaining('Time to Live is off')],
    });
  });
});

describe('a fleet that starts at once', () => {
  const throttled = () => awsError('ThrottlingException');
  /** Refuses the first `count` calls, from whichever instances they come. */
  const refusing = (count: number, name: string, answer?) => (input, ask) =>
    count-- > 0 ? awsError(name) : (answer ?? ask)(input);
  const boot = (store: DynamoDbStore) => store.migrate().then(() => warningsOf(store));

  it('creates its table, with Time to Live, though each call about it is throttled', async () => {
    const { table, storeWith } = newTable();
    const limits = {
      DescribeTable: refusing(8, 'ThrottlingException'),
      CreateTable: refusing(3, 'LimitExceededException'),
      UpdateTimeToLive: refusing(3, 'ThrottlingException', TIME_TO_LIVE.UpdateTimeToLive),
      DescribeTimeToLive: throttled,
    };
    const warnings = await Promise.all(Array.from({ length: 8 }, () => boot(storeWith(limits))));
    expect({ warnings: warnings.flat(), ttl: ttlAttributes.get(table) }).toEqual({
      warnings: [],
      ttl: 'expires_at',
    });
  });

  it('asks once for the Time to Live of a table that exists, and boots without the answer', async () => {
    let asked = 0;
    const store = (await migrated()).storeWith({
      DescribeTimeToLive: () => (asked++, throttled()),
    });
    expect({ warnings: await boot(store), asked }).toEqual({ warnings: [], asked: 1 });
  });

  it('does not take a throttled check for one that has passed, which could hide a global table', async () => {
    const store = (await migrated()).storeWith({ DescribeTable: throttled });
    expect((await failureOf(store.check())).name).toBe('ThrottlingException');
  });
});

describe('the boot check', () => {
  const denied = () => awsError('AccessDeniedException');

  it('names a missing table, as a failed call does', async () => {
    const { table, storeWith } = newTable();
    const store = storeWith({ DescribeTable: denied });
    const { message } = await failureOf(store.claim('key', claimOf('a')));
    expect({ message, warnings: await warningsOf(store) }).toEqual({
      message: expect.stringContaining(`"${table}" does not exist`),
      warnings: [message],
    });
  });

  it.each(['GetItem', 'PutItem', 'DeleteItem'])('names the missing right to %s', async (action) => {
    const store = (await migrated()).storeWith({ [action]: denied });
    expect(await warningsOf(store)).toEqual([expect.stringContaining(`dynamodb:${action}`)]);
  });

  it.each(['DescribeTable', 'DescribeTimeToLive'])(
    'needs no right to %s, and writes nothing',
    async (action) => {
      let writes = 0;
      const PutItem = (_, ask) => ask().then(() => void writes++);
      const store = (await migrated()).storeWith({ [action]: denied, PutItem });
      expect({ warnings: await warningsOf(store), writes }).toEqual({ warnings: [], writes: 0 });
    },
  );

  it.each([
    [undefined, [expect.stringContaining('is a global table')]],
    ['STRONG', []],
  ])('judges a global table whose consistency is %s', async (MultiRegionConsistency, warnings) => {
    const store = (await migrated()).storeWith({
      DescribeTable: async (_, ask) => ({
        Table: {
          ...(await ask()).Table,
          Replicas: [{ RegionName: 'eu-west-1' }],
          MultiRegionConsistency,
        },
      }),
    });
    expect(await warningsOf(store)).toEqual(warnings);
  });
});

describe('the constructor', () => {
  it.each([
    ['nothing', undefined],
    ['a client of the SDK v2', { getItem: () => undefined }],
    ["another service's client", { send: () => undefined, config: { serviceId: 'S3' } }],
  ])('refuses %s', (_, client) => {
    expect(() => new DynamoDbStore(client as unknown as DynamoDbClient)).toThrow('AWS SDK v3');
  });

  it('takes a client that names its service as SDK 3.0 does', () => {
    const client = { send: () => Promise.resolve(), config: { serviceId: 'dynamodb' } };
    expect(() => new DynamoDbStore(client)).not.toThrow();
  });

  it.each(['', 'ab', 'my table'])('refuses the table %j', (table) => {
    expect(() => new DynamoDbStore(connect(), { table })).toThrow('"DynamoDbStore.table"');
  });

  it.each([
    [undefined, 'idempotency_records'],
    [
      'arn:aws:dynamodb:us-east-1:000000000000:table/keys',
      'arn:aws:dynamodb:us-east-1:000000000000:table/keys',
    ],
  ])('takes the table %s', (table, prefix) => {
    expect(new DynamoDbStore(connect(), { table }).info).toMatchObject({ prefix });
  });
});
