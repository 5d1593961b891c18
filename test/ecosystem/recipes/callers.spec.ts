// The recipes of docs/snippets/callers.ts, with the libraries that they name.
import { describe, expect, it } from '@jest/globals';
import { Controller, Global, Inject, Module, Post } from '@nestjs/common';
import { APP_GUARD } from '@nestjs/core';
import { CommandBus, CqrsModule } from '@nestjs/cqrs';
import session from 'express-session';
import { Idempotent, webhook } from 'nestjs-idempotency';
import Stripe from 'stripe';
import type { Shop } from '../../../docs/snippets/callers.js';
import {
  ADAPTERS,
  expectRefusal,
  expectReplay,
  startApp,
  type AdapterName,
  type AppSpec,
} from '../../support/apps.js';
import { typed } from '../../support/client.js';
import { letCommonJsRequireNest } from '../common-js.js';
import { numbered } from '../../support/entry-points.js';
import { startPlainRoute } from '../../support/plain.js';

await letCommonJsRequireNest();
const { ThrottlerModule } = await import('@nestjs/throttler');
const { ClsModule, ClsService } = await import('nestjs-cls');
const recipes = await import('../../../docs/snippets/callers.js');

class FakeShop extends recipes.Shop {
  readonly acts: string[] = [];
  readonly orders = new Set<unknown>();
  readonly tokens = new Set<unknown>(['123456']);
  accountOf = async (apiKey) => apiKey.split('-')[0];
  hasOrder = async (id) => this.orders.has(id);
  spendToken = async (token) => this.tokens.delete(token);
  async act(what, on) {
    if (what === 'delete') this.orders.delete(on);
    return { id: `id-${this.acts.push(what)}`, ok: this.acts.length > 1 };
  }
}

@Controller()
class Things {
  constructor(@Inject(recipes.Shop) private readonly shop: Shop) {}
  @Post('things') @Idempotent() create() {
    return this.shop.act('create', undefined);
  }
}

async function startShop(adapter: AdapterName, spec: AppSpec = {}) {
  const shop = new FakeShop();
  @Global()
  @Module({ providers: [{ provide: recipes.Shop, useValue: shop }], exports: [recipes.Shop] })
  class ShopModule {}
  const app = await startApp(adapter, {
    controllers: [recipes.ShopController, Things],
    nest: { rawBody: true },
    module: { scope: () => 'ada' },
    ...spec,
    imports: [ShopModule, ...(spec.imports ?? [])],
  });
  return { ...app, shop };
}

it("keeps tenants' commands apart, with nestjs-cls and @nestjs/cqrs", async () => {
  const { app } = await startShop('Express', {
    idempotency: recipes.tenantsFromCls(),
    imports: [ClsModule.forRoot({ global: true }), CqrsModule.forRoot()],
    controllers: [],
    providers: [recipes.ShipOrderHandler],
  });
  const cls = app.get(ClsService);
  const shipAs = (tenant) =>
    cls.run(async () => {
      cls.set('tenant', tenant);
      return (await app.get(CommandBus).execute(new recipes.ShipOrder('1'))).id;
    });
  expect(await Promise.all(['a', 'b', 'a', 'b'].map(shipAs))).toEqual([
    'id-1',
    'id-2',
    'id-1',
    'id-2',
  ]);
  await expect(shipAs(undefined)).rejects.toThrow('has no tenant');
});

it('frees the key of a charge that returns a failure', async () => {
  const { app, shop } = await startShop('Express', { providers: [recipes.Billing] });
  for (const ok of [false, true, true]) {
    expect(await app.get(recipes.Billing).charge({ id: '1' })).toMatchObject({ ok });
  }
  expect(shop.acts).toEqual(['charge', 'charge']);
});

it('signs the retry of a sign-up in, whether or not it has the first cookie', async () => {
  const { send, shop } = await startShop('Express', {
    setUp(app) {
      app.use(session({ secret: 'secret', resave: false, saveUninitialized: false }));
      app.use('/me', (request, response) => response.json({ id: request.session.userId }));
      app.use(
        (request, _response, next) => ((request.user = { id: request.session.userId }), next()),
      );
    },
  });
  const signUp = (headers = {}) =>
    send({ path: '/sign-up', body: { password: 'secret' }, headers });
  const cookieOf = ({ headers }) => ({ cookie: headers['set-cookie'][0].split(';')[0] });
  const [first, lost] = [await signUp(), await signUp()];
  expect({
    me: (await send({ path: '/me', headers: cookieOf(lost) })).json,
    signedIn: (await signUp(cookieOf(first))).replayed,
    acts: shop.acts,
  }).toEqual({ me: { id: 'id-1' }, signedIn: true, acts: ['sign up'] });
});

describe.each(ADAPTERS)('on %s', (adapter) => {
  const idsFor = async (send, name, values) => {
    const ids: unknown[] = [];
    for (const value of values) ids.push((await send({ headers: { [name]: value } })).json.id);
    return ids;
  };

  it("keeps one user's organisations apart", async () => {
    const signIn = (context) => {
      const request = context.switchToHttp().getRequest();
      return Boolean(
        (request.user = { id: 'ada', organisation: request.headers['x-organisation'] }),
      );
    };
    const { send } = await startShop(adapter, {
      idempotency: recipes.tenantsFromUser(),
      providers: [{ provide: APP_GUARD, useValue: { canActivate: signIn } }],
    });
    expect(await idsFor(send, 'x-organisation', ['a', 'b', 'a'])).toEqual(['id-1', 'id-2', 'id-1']);
  });

  it("keeps an account's keys when its API key is rotated", async () => {
    const { send } = await startShop(adapter, { idempotency: recipes.scopeFromApiKey() });
    expect(await idsFor(send, 'x-api-key', ['a-old', 'b-old', 'a-new'])).toEqual([
      'id-1',
      'id-2',
      'id-1',
    ]);
  });

  it('lets a retry past @nestjs/throttler, and nothing else', async () => {
    const { send } = await startShop(adapter, {
      imports: [ThrottlerModule.forRoot([{ ttl: 60_000, limit: 1 }])],
      providers: [{ provide: APP_GUARD, useClass: recipes.RetryFriendlyThrottler }],
    });
    expect({
      first: (await send()).status,
      otherKey: (await send({ key: 'key-2' })).status,
      otherBody: (await send({ body: { other: true } })).status,
      retry: (await send()).status,
    }).toEqual({ first: 201, otherKey: 429, otherBody: 429, retry: 201 });
  });

  it('replays a DELETE whose order is gone', async () => {
    const { send, shop } = await startShop(adapter);
    shop.orders.add('1');
    const remove = (key?) => send({ method: 'DELETE', path: '/orders/1', key });
    expectReplay(await remove(), await remove());
    expect({ otherKey: (await remove('key-2')).status, acts: shop.acts }).toEqual({
      otherKey: 404,
      acts: ['delete'],
    });
  });

  it('replays a transfer whose token is spent', async () => {
    const { send } = await startShop(adapter);
    const transfer = (amount) =>
      send({ path: '/transfers', body: { amount }, headers: { 'x-token': '123456' } });
    expectReplay(await transfer(1), await transfer(1));
    expect((await transfer(2)).status).toBe(403);
  });

  it('gives no transfer to a caller with no token, if nobody is signed in', async () => {
    const { send } = await startShop(adapter, { module: {} });
    const transfer = (headers) =>
      send({ path: '/transfers', headers: { cookie: 'lang=en', ...headers } });
    await transfer({ 'x-token': '123456' });
    expect((await transfer({})).status).toBe(403);
  });

  it('signs a URL anew', async () => {
    const { send } = await startShop(adapter);
    const [first, retry] = [await send({ path: '/exports' }), await send({ path: '/exports' })];
    expect(retry.json).toEqual({ id: first.json.id, url: expect.stringContaining('signature=') });
    expect(retry.json.url).not.toBe(first.json.url);
  });

  describe("Stripe's webhook", () => {
    let deliveries = 0;
    function delivery(id, secret = recipes.WEBHOOK_SECRET) {
      const data = { object: { metadata: { orderId: '1' } } };
      const payload = JSON.stringify({ id, pending_webhooks: ++deliveries, data });
      const signature = Stripe.webhooks.generateTestHeaderString({ payload, secret });
      const headers = { 'stripe-signature': signature, cookie: `edge=${deliveries}` };
      return {
        path: '/webhooks/stripe',
        key: `key-${deliveries}`,
        ...typed('application/json', payload, headers),
      };
    }
    const start = () => startShop(adapter, { module: { strict: true, tenant: () => undefined } });

    it('runs an event that came before its order on a later delivery, and once', async () => {
      const { send, shop } = await start();
      expect((await send(delivery('evt_1'))).status).toBe(404);
      shop.orders.add('1');
      expectReplay(await send(delivery('evt_1')), await send(delivery('evt_1')));
      expect(shop.acts).toEqual(['mark paid']);
    });

    it('refuses a forged delivery and a body with no id', async () => {
      const { send, shop } = await start();
      shop.orders.add('1');
      expect((await send(delivery('evt_1', 'whsec_other'))).status).toBe(401);
      expectRefusal(await send(delivery(undefined)), 400, 'KEY_REQUIRED');
      expect(shop.acts).toEqual([]);
    });

    it('keeps an event for 35 days', async () => {
      const { service } = await start();
      expect(
        service.handlers.find(({ process }) => process === 'POST /webhooks/stripe')?.config.toJSON()
          .ttl,
      ).toBe('35d');
    });
  });
});

it('has the defaults of a webhook without Nest too', async () => {
  const app = await startPlainRoute(
    'Express 5',
    (given) => (given.res.status(given.run === 1 ? 404 : 200), numbered(given)),
    {
      options: webhook({ key: 'body.id', process: 'stripe' }),
    },
  );
  const deliver = (attempt) => app.send({ body: { id: 'evt_1', attempt } });
  expect((await deliver(1)).status).toBe(404);
  expectReplay(await deliver(2), await deliver(3));
});
