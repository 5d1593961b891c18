// With no option set, nobody gets another caller's response, and no real retry is refused.
import { describe, expect, it } from '@jest/globals';
import { MemoryStore, webhook } from 'nestjs-idempotency';
import { expectRefusal, expectReplay } from '../support/apps.js';
import { numbered } from '../support/entry-points.js';
import { eachServer } from '../support/stacks.js';
import { down } from '../support/tools.js';

const RANDOM = '1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed';

class Member {
  id = 1;
  constructor(private readonly claims_: object) {}
  get orgId() {
    return this.claims_['org'];
  }
}

/** The fields that a sign-in puts on the request, and the headers, of a caller in tenant `id`. */
const TENANTS: [string, (id: string) => { fields?: object; headers?: object }][] = [
  ['user.tenantId', (id) => ({ fields: { user: { id: 1, tenantId: id } } })],
  ['user.org_id', (id) => ({ fields: { user: { sub: 1, org_id: id } } })],
  ['user.workspace.id', (id) => ({ fields: { user: { id: 1, workspace: { id } } } })],
  ['a getter', (org) => ({ fields: { user: new Member({ org }) } })],
  ["the token's issuer", (id) => ({ fields: { user: { sub: 1, iss: `https://${id}.test/` } } })],
  ['a custom claim', (id) => ({ fields: { user: { sub: 1, 'https://app.test/org_id': id } } })],
  ['request.tenant', (id) => ({ fields: { user: { id: 1 }, tenant: { id, name: 'Shop' } } })],
  [
    "request.tenantId beside the user's own",
    (tenantId) => ({ fields: { user: { id: 1, tenantId: 'a' }, tenantId } }),
  ],
  [
    'request.tenant.name',
    (name) => ({ fields: { user: { id: 1 }, tenant: { name, schema: name } } }),
  ],
  ['the session', (tenantId) => ({ fields: { user: { id: 1 }, session: { tenantId } } })],
  ['X-Tenant-Id', (id) => ({ fields: { user: { id: 1 } }, headers: { 'x-tenant-id': id } })],
  ['Stripe-Account', (id) => ({ fields: { user: { id: 1 } }, headers: { 'stripe-account': id } })],
];

/** What changes between two tries of one request. */
const changing = (n: number) => ({
  traceparent: `00-${n}-01`,
  tracestate: `a=${n}`,
  baggage: `a=${n}`,
  'sentry-trace': `${n}`,
  'x-b3-spanid': `${n}`,
  'x-datadog-parent-id': `${n}`,
  'x-request-id': `${n}`,
  'x-correlation-id': `${n}`,
  'x-amzn-trace-id': `${n}`,
  'x-amz-cf-id': `${n}`,
  'x-amz-date': `${n}`,
  'amz-sdk-request': `attempt=${n}`,
  'x-forwarded-for': `10.0.0.${n}`,
  'x-real-ip': `10.0.0.${n}`,
  'x-appengine-user-ip': `10.0.0.${n}`,
  'function-execution-id': `${n}`,
  'x-unique-id': `${n}`,
  'x-forwarded-client-cert': `By=spiffe://api;Hash=a${n};Subject="";URI=spiffe://gateway`,
  'x-aws-waf-token': `${n}`,
  'cf-ray': `${n}`,
  via: `1.1 edge-${n}`,
  'x-envoy-attempt-count': `${n}`,
  'x-stainless-retry-count': `${n}`,
  'x-stripe-client-telemetry': `${n}`,
  'x-stripe-client-user-agent': `${n}`,
  'stripe-signature': `t=${n}`,
  'svix-timestamp': `${n}`,
  'postman-token': `${n}`,
  'user-agent': `app/${n}`,
  'x-app-version': `${n}`,
  date: `${n}`,
  referer: `https://app.test/${n}`,
  'accept-language': n % 2 ? 'en' : 'pl',
  'x-csrf-token': `${n}`,
  'x-xsrf-token': `${n}`,
  'x-recaptcha-token': `${n}`,
  'sec-fetch-user': `?${n}`,
  host: `10.0.0.${n}:300${n}`,
  cookie: `AWSALB=${n}; cart=7; _ga_X1=${n}; __cf_bm=${n}; XSRF-TOKEN=${n}; mp_1a_mixpanel=${n}`,
});

eachServer(({ route }) => {
  /** `send` takes the fields that the sign-in is to put on the request. */
  async function start(spec = {}, handle: (given) => unknown = numbered) {
    let signedIn: object | undefined;
    const guard = (request) => Boolean(Object.assign(request, signedIn));
    const app = await route(handle, { ...spec, guard });
    const send = ({ fields, ...sent }: { fields?: object; [other: string]: unknown }) => {
      signedIn = fields;
      return app.send(sent);
    };
    return { app, send };
  }

  async function expectKeptApart(own, other, difference: string, spec = {}) {
    const { app, send } = await start(spec);
    const first = await send(own);
    const second = await send(other);
    expectRefusal(second, 422, 'KEY_REUSED');
    expect(second.json.detail).toContain(difference);
    expectReplay(first, await send(own));
    expect(app.runs).toBe(1);
  }

  describe('one user id in two tenants', () => {
    it.each(TENANTS)('is told apart by %s, even under a random key', (_name, of) =>
      expectKeptApart({ key: RANDOM, ...of('a') }, { key: RANDOM, ...of('b') }, 'another tenant'),
    );

    it('is told apart by the host', () => {
      const at = (host) => ({ fields: { user: { id: 1 } }, headers: { host } });
      return expectKeptApart(at('a.shop.test'), at('b.shop.test'), 'another host');
    });

    const [[, inTenant]] = TENANTS;

    it('is told apart where the tenant option yields nothing', () =>
      expectKeptApart(inTenant('a'), inTenant('b'), 'another tenant', {
        options: { tenant: () => undefined },
      }));

    it('is not told that work is done, or given a step, of the other tenant', async () => {
      const unkept = await start({ options: { maxResponseSize: 0 } });
      await unkept.send(inTenant('a'));
      expectRefusal(await unkept.send(inTenant('b')), 422, 'KEY_REUSED');
      expectRefusal(await unkept.send(inTenant('a')), 410, 'RESULT_UNAVAILABLE');

      const seen: unknown[] = [];
      const stepped = await start({}, async ({ attempt, run }) => {
        seen.push(await attempt.step('charge', () => run));
        return down();
      });
      for (const id of ['a', 'b', 'a']) await stepped.send(inTenant(id));
      expect(seen).toEqual([1, 1]);
    });

    it("does not get what resolve() has recorded for the other tenant's steps", async () => {
      const { app, send } = await start({}, ({ attempt }) =>
        attempt.step('charge', () => 1).then(down),
      );
      await send(inTenant('a'));
      const lookup = { from: 'header', scope: 1, route: 'POST /things' };
      await app.service['resolve']('key-1', { response: { status: 201 } }, lookup);
      expectRefusal(await send(inTenant('b')), 422, 'KEY_REUSED');
      expect((await send(inTenant('a'))).status).toBe(201);
    });

    it('is one caller under tenant: false', async () => {
      const { send } = await start({ options: { tenant: false } });
      expectReplay(await send(inTenant('a')), await send(inTenant('b')));
    });
  });

  describe('callers with no scope', () => {
    it.each([
      'api-key',
      'x-auth-token',
      'x-session',
      'x-user-id',
      'x-user-unique-id',
      'x-forwarded-client-cert',
      'x-forwarded-user',
      'x-ms-client-principal-id',
      'x-client-secret',
      'vendure-token',
    ])("are told apart by %s, even behind one gateway's token and under a random key", (name) => {
      const as = (who) => ({ key: RANDOM, headers: { authorization: 'gateway', [name]: who } });
      return expectKeptApart(as('ann'), as('bob'), 'other credentials');
    });

    it('are told apart by a list that a guard puts in the headers, as it was before the handler', async () => {
      let groups: string[];
      const guard = ({ headers }) => Boolean((headers['x-groups'] = [...groups]));
      const app = await route(({ req }) => req.headers['x-groups'].shift(), { guard });
      const as = (...given: string[]) => ((groups = given), app.send());
      const first = await as('admin', 'staff');
      expectRefusal(await as('staff'), 422, 'KEY_REUSED');
      expectReplay(first, await as('admin', 'staff'));
    });

    it.each(['x-customer', 'x-instance-id', 'cookie'])(
      'are told apart by any other header: %s',
      (name) => {
        const as = (who) => ({
          headers: { authorization: 'Basic c3RhZ2luZw==', [name]: `id=${who}` },
        });
        return expectKeptApart(as('ann'), as('bob'), 'other headers or cookies');
      },
    );

    it('are told apart by the browser if they have no session yet, but not by its version', async () => {
      const using = (browser) => ({ headers: { 'user-agent': `Mozilla/5.0 ${browser}` } });
      await expectKeptApart(using('Firefox/140.0'), using('Safari/605.1'), 'other headers');
      const { send } = await start();
      expectReplay(await send(using('Firefox/140.0')), await send(using('Firefox/141.0.2')));
    });

    it.each(['mp_session', 'amp_token', 'NSC_AAAC'])('are told apart by the cookie %s', (name) => {
      const as = (who) => ({ key: RANDOM, headers: { cookie: `_ga=1; ${name}=${who}` } });
      return expectKeptApart(as('ann'), as('bob'), 'another caller');
    });

    it('include those whose scope lacks its id', () => {
      const as = (authorization) => ({ headers: { authorization } });
      const options = { scope: ({ user }) => `acme:${user?.id}` };
      return expectKeptApart(as('ann'), as('bob'), 'other credentials', { options });
    });

    it("include those for whom a gateway calls, although that is the request's user", () => {
      const as = (who) => ({ fields: { user: { sub: 'gateway' } }, headers: { 'x-user-id': who } });
      return expectKeptApart(as('ann'), as('bob'), 'another user');
    });

    it('do not get the response of one who sent a header by leaving it out', () =>
      expectKeptApart({ headers: { 'api-key': 'ann' } }, {}, 'other credentials'));

    it('are told apart by any header if the sign-in comes after the claim', async () => {
      const app = await route(({ req }) => (req.user = { id: req.headers['x-who'] }));
      const as = (who) => ({ key: RANDOM, headers: { 'x-who': who } });
      const first = await app.send(as('ann'));
      expectRefusal(await app.send(as('bob')), 422, 'KEY_REUSED');
      expectReplay(first, await app.send(as('ann')));
    });
  });

  describe('a real retry', () => {
    it.each(['order-1', RANDOM])(
      'of a guest replays on another instance, under the key %s',
      async (key) => {
        const module = { store: new MemoryStore() };
        const [one, other] = [await route(numbered, { module }), await route(numbered, { module })];
        expectReplay(
          await one.send({ key, headers: changing(1) }),
          await other.send({ key: `"${key}"`, headers: changing(2) }),
        );
      },
    );

    it('of a guest replays if a load balancer has set its first cookie since', async () => {
      const app = await route(numbered);
      expectReplay(await app.send(), await app.send({ headers: { cookie: 'AWSALB=1' } }));
    });

    it.each([false, true])(
      'with a random key may change any other header (hashKey: %s)',
      async (hashKey) => {
        const app = await route(numbered, { options: { hashKey } });
        const attempt = (n) => ({
          key: `sdk-${RANDOM}`,
          headers: { 'x-own': n, host: `n${n}.test` },
        });
        expectReplay(await app.send(attempt('1')), await app.send(attempt('2')));
      },
    );

    it('of a user may have a new token, a new balance and the organization that it created', async () => {
      const { send } = await start();
      const as = (n: number, more = {}) => ({
        headers: {
          ...changing(n),
          authorization: `Bearer ${n}`,
          'x-own': n,
          host: `app.test:${n}`,
        },
        fields: {
          user: {
            sub: 1,
            iss: 'us',
            iat: n,
            accountBalance: n,
            account: { id: 7, balance: n },
            ...more,
          },
        },
      });
      expectReplay(await send(as(1)), await send(as(2, { orgId: 'new' })));
    });

    it('of a user with a random key may have switched tenants, or have come from a cache', async () => {
      const { send } = await start();
      const as = (user) => ({
        key: RANDOM,
        fields: { user: { id: 1, organizationId: 7, ...user } },
      });
      expectReplay(
        await send(as({ currentOrgId: 7, organization: { id: 7 } })),
        await send(as({ currentOrgId: 8 })),
      );
    });

    it('of a webhook may differ in anything but its id', async () => {
      const app = await route(numbered, { options: webhook({ key: 'body.id', process: 'shop' }) });
      const delivery = (n) => ({ body: { id: 1 }, headers: { host: `${n}.test`, 'x-shop-id': n } });
      expectReplay(await app.send(delivery('a')), await app.send(delivery('b')));
    });

    it('is never told to use a new key', async () => {
      const app = await route(numbered);
      await app.send({ headers: { cookie: 'cart=1' } });
      const { json } = await app.send({ headers: { cookie: 'cart=2' } });
      expect(json.detail).toMatch(/send it exactly as before.*a new key would repeat it/);
    });
  });
});
