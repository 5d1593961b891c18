// The recipe of docs/guides/migrate.md.
import { beforeAll, beforeEach, expect, it } from '@jest/globals';
import {
  ConflictException,
  UseInterceptors,
  type CallHandler,
  type ExecutionContext,
} from '@nestjs/common';
import { Redis } from 'ioredis';
import { createIdempotency } from 'nestjs-idempotency/core';
import { RedisStore } from 'nestjs-idempotency/redis';
import { concatMap, of } from 'rxjs';
import {
  importKeys,
  parseNodeIdempotency,
  parseOwnKey,
} from '../../docs/snippets/guides/migrate.js';
import { startRoute } from '../support/apps.js';
import { at } from '../support/redis-app.js';
import type { Server } from '../support/servers/process.js';
import { startRedis } from '../support/servers/redis.js';
import { afterTest, describeWith, gate, logged, logger } from '../support/tools.js';

const HOUR = 3_600_000;
const ADA = { from: 'header', tenant: 'acme', scope: 'ada' } as const;

describeWith(['redis-server'], 'moving from other idempotency code', () => {
  let server: Server, redis: Redis;
  beforeAll(async () => void (server = await startRedis()));
  beforeEach(async () => {
    redis = new Redis(at(server));
    afterTest(() => redis.disconnect());
    await redis.flushall();
  });

  const newStore = () => new RedisStore(redis, { prefix: 'orders:' });

  /** What apps write by hand: a marker while the handler runs, and then its value. */
  const oldInterceptor = {
    async intercept(context: ExecutionContext, next: CallHandler) {
      const { user, headers } = context.switchToHttp().getRequest();
      const name = `idempotency:${user.tenant}:${user.id}:${headers['idempotency-key']}`;
      if (!(await redis.set(name, '{}', 'PX', HOUR, 'NX'))) {
        const { status, body } = JSON.parse((await redis.get(name))!);
        if (!status) throw new ConflictException();
        return of(body);
      }
      const save = async (body) => {
        const { statusCode: status } = context.switchToHttp().getResponse();
        await redis.set(name, JSON.stringify({ status, body }), 'PX', HOUR);
        return body;
      };
      return next.handle().pipe(concatMap(save));
    },
  };

  async function startInstance(
    release: 'old' | 'both' | 'new',
    { hasTenants = true, work = async () => {} } = {},
  ) {
    const tenant = (context) => context.switchToHttp().getRequest().user.tenant;
    const handle = async ({ run }) => (await work(), { release, run });
    const app = await startRoute('Express', handle, {
      module: {
        store: newStore(),
        strict: true,
        enabled: release !== 'old',
        tenant: hasTenants && tenant,
      },
      decorators: release === 'new' ? [] : [UseInterceptors(oldInterceptor)],
      guard(request) {
        request.user = { tenant: request.headers.tenant, id: request.headers.user };
        return true;
      },
    });
    const order = (key, { tenant = 'acme', user = 'ada', item = 'book', path = '/things' } = {}) =>
      app.send({ key, path, headers: { tenant, user }, body: { item } });
    return Object.assign(app, { order });
  }

  function startScript() {
    const idempotency = createIdempotency({ store: newStore(), strict: true, logger });
    afterTest(() => idempotency.close());
    const run = (prefix = 'idempotency:', parse = parseOwnKey) =>
      importKeys(redis, idempotency, prefix, 'POST /things', parse);
    return { idempotency, run };
  }

  it('runs each key once through both deploys', async () => {
    const [old, both] = [await startInstance('old'), await startInstance('both')];
    const keys = ['before:the:deploy', 'during'];
    const first = [await old.order(keys[0]), await both.order(keys[1])];
    const crossed = [await both.order(keys[0]), await old.order(keys[1])];

    const { run } = startScript();
    const reports = [await run(), await run()];
    const fresh = await startInstance('new');
    const last = [await fresh.order(keys[0]), await fresh.order(keys[1])];
    await fresh.order('after');
    const after = await both.order('after');

    const essence = ({ status, text, headers }) => ({
      status,
      text,
      type: headers['content-type'],
    });
    expect(crossed.map(essence)).toEqual(first.map(essence));
    expect(last.map(essence)).toEqual(first.map(essence));
    expect({
      imported: reports.map(({ imported }) => imported),
      replayed: [...last, after].map(({ replayed }) => replayed),
      runs: { old: old.runs, both: both.runs, new: fresh.runs },
      warnings: logged('warn'),
    }).toEqual({
      imported: [1, 0],
      replayed: [true, true, true],
      runs: { old: 1, both: 1, new: 1 },
      warnings: [],
    });
  });

  it('replays an imported key to its owner for any request to its route, and to nobody else', async () => {
    await (await startInstance('old')).order('key');
    await startScript().run();
    const { order } = await startInstance('new');
    expect({
      otherBody: (await order('key', { item: 'lamp' })).replayed,
      otherPath: (await order('key', { path: '/things/1' })).replayed,
      otherUser: (await order('key', { user: 'bob' })).replayed,
      otherTenant: (await order('key', { tenant: 'globex' })).replayed,
    }).toEqual({ otherBody: true, otherPath: false, otherUser: false, otherTenant: false });
  });

  it('keeps the time that each key had left', async () => {
    const record = JSON.stringify({ status: 204 });
    await redis.set('idempotency:acme:ada:soon', record, 'PX', HOUR / 6);
    await redis.set('idempotency:acme:ada:never', record);
    await startScript().run();
    const minutesLeft = async (key) => {
      const [name] = await redis.keys(`orders:*:${key}`);
      return Math.round((await redis.pttl(name)) / 60_000);
    };
    expect({ soon: await minutesLeft('soon'), never: await minutesLeft('never') }).toEqual({
      soon: 10,
      never: 24 * 60,
    });
  });

  it('reports unfinished keys, which can be settled or left to run again', async () => {
    const held = gate();
    const both = await startInstance('both', { work: held.pass });
    const running = both.order('running');
    await held.reached;
    await redis.set('idempotency:acme:ada:died', '{}', 'PX', HOUR);
    await redis.set('idempotency:acme:ada:failed', '{"status":500}', 'PX', HOUR);

    const { idempotency, run } = startScript();
    const unfinished = async () => (await run()).unfinished.map((name) => name.split(':')[3]);
    expect((await unfinished()).sort()).toEqual(['died', 'failed', 'running']);
    held.open();
    await running;
    expect((await unfinished()).sort()).toEqual(['died', 'failed']);

    await idempotency.resolve(
      'died',
      { response: { status: 201, body: { found: true } } },
      { ...ADA, route: 'POST /things' },
    );
    const { order } = await startInstance('new');
    expect({
      running: (await order('running')).json,
      died: (await order('died')).json,
      failed: (await order('failed')).json,
    }).toEqual({
      running: { release: 'both', run: 1 },
      died: { found: true },
      failed: { release: 'new', run: 1 },
    });
  });

  it('imports the records of @node-idempotency/nestjs 1.0.4', async () => {
    const prefix = 'node-idempotency:POST:/things:';
    const complete = (response) => ({ status: 'COMPLETE', fingerPrint: '6b1f', response });
    const body = { id: 7, userId: 'ada' };
    const records = {
      done: complete({ additional: { statusCode: 201 }, body }),
      declined: complete({ additional: { statusCode: 402 }, error: { status: 402 } }),
      running: { status: 'IN_PROGRESS', fingerPrint: '6b1f' },
    };
    for (const [key, record] of Object.entries(records)) {
      await redis.set(prefix + key, JSON.stringify(record), 'PX', HOUR);
    }

    const { imported, unfinished } = await startScript().run(prefix, parseNodeIdempotency);
    const fresh = await startInstance('new', { hasTenants: false });
    const { status, json } = await fresh.order('done');
    expect({ imported, unfinished: unfinished.sort(), status, json, runs: fresh.runs }).toEqual({
      imported: 1,
      unfinished: [`${prefix}declined`, `${prefix}running`],
      status: 201,
      json: body,
      runs: 0,
    });
  });
});
