import { gzipSync } from 'node:zlib';
import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import ts from 'typescript';
import {
  ADAPTERS,
  expectRefusal,
  expectReplay,
  startContext,
  startRoute,
} from '../support/apps.js';
import { CALLS, startMethod } from '../support/calls.js';
import { typed } from '../support/client.js';
import { ROUTES } from '../support/entry-points.js';
import { failureOf, logged, tampered } from '../support/tools.js';

const numbered = ({ run }) => ({ run });

class UserId {
  readonly #value: string;
  constructor(value: string) {
    this.#value = value;
  }
  toString() {
    return this.#value;
  }
}
class AdminId extends UserId {}
class TaggedId extends UserId {
  readonly kind = 'user';
}
class PrintableId extends UserId {
  toJSON() {
    return this.toString();
  }
}
const SECRET = Symbol('secret');
class SymbolId {
  constructor(value: string) {
    this[SECRET] = value;
  }
}
class QuietId {
  constructor(value: string) {
    Object.defineProperty(this, 'value', { value });
  }
}
const vault = new WeakMap();
class VaultId {
  constructor(value: string) {
    vault.set(this, value);
  }
  get value() {
    return vault.get(this);
  }
}

/** Nest's older templates target ES2021, where `#private` becomes a WeakMap. */
const { outputText } = ts.transpileModule(
  'class CompiledId { #value; constructor(value) { this.#value = value; } get value() { return this.#value; } }',
  { compilerOptions: { target: ts.ScriptTarget.ES2021 } },
);
const CompiledId = (0, eval)(`(() => { ${outputText}; return CompiledId; })()`);

describe('a value that hides its state', () => {
  describe.each(ADAPTERS)('on %s', (adapter) => {
    const signedIn = (Id, options = {}) =>
      startRoute(adapter, numbered, {
        options,
        setUp: (nest) =>
          nest.use((req, _, next) => {
            req.user = { tenant: 't', id: new Id(req.headers['x-user']) };
            next();
          }),
      });
    const as = (user, headers = {}) => ({ headers: { 'x-user': user, ...headers } });
    const scope = (request) => {
      const { tenant, id } = request.user ?? request.raw.user;
      return [tenant, id];
    };

    it.each([
      ['a scope', { scope }],
      ['the default scope', {}],
      ['a fingerprint', { scope: false, fingerprint: scope }],
    ])('is refused in %s, by the name of its class', async (_name, options) => {
      const app = await signedIn(UserId, options);
      const statuses = [(await app.send(as('a'))).status, (await app.send(as('b'))).status];
      expect({ statuses, runs: app.runs }).toEqual({ statuses: [500, 500], runs: 0 });
      expect(logged('error')[0]).toMatch(/UserId.*toJSON/);
    });

    it('is refused in a user who has no id, whatever else the user shows', async () => {
      const guard = (request) => Boolean((request.user = new TaggedId(request.headers['x-who'])));
      const app = await startRoute(adapter, numbered, { guard });
      const { status } = await app.send({ headers: { authorization: 'gateway', 'x-who': 'a' } });
      expect({ status, runs: app.runs }).toEqual({ status: 500, runs: 0 });
      expect(logged('error')[0]).toMatch(/hidden state.*Set scope/);
    });

    it('is told apart once it has a toJSON()', async () => {
      const app = await signedIn(PrintableId, { scope });
      const first = await app.send(as('a'));
      expect((await app.send(as('b'))).json).toEqual({ run: 2 });
      expectReplay(first, await app.send(as('a')));
      expect(logged('warn')).toEqual([]);
    });
  });

  describe.each(CALLS)('on $kind', ({ start }) => {
    it.each(['key', 'scope', 'fingerprint'])('is refused in the %s', async (option) => {
      const app = await start(numbered, {
        options: { hashKey: true, [option]: ({ id }) => ['t', new UserId(id)] },
      });
      await failureOf(app.call());
      expect(app.runs).toBe(0);
    });
  });

  it("is refused on a consumer when the module's scope yields it", async () => {
    const app = await startMethod(numbered, { module: { scope: () => ['t', new UserId('a')] } });
    expect((await failureOf(app.call())).message).toContain('UserId');
  });

  describe('in a service call', () => {
    const places = (id): [unknown, object][] => [
      [{ order: 1, id }, { hashKey: true }],
      ['scoped', { scope: ['t', id] }],
      ['compared', { fingerprint: new Map([['id', id]]) }],
    ];

    it.each([UserId, AdminId, CompiledId, SymbolId, QuietId, TaggedId, VaultId])(
      '%p is refused',
      async (Id) => {
        const { service } = await startContext();
        for (const [key, options] of places(new Id('a'))) {
          expect(
            await failureOf(
              service.execute(key as never, () => 1, { process: 'default', ...options }),
            ),
          ).toMatchObject({
            code: 'IDEMPOTENCY_MISUSE',
            message: expect.stringContaining(`instance of ${Id.name},`),
          });
        }
      },
    );

    it('a class that hides nothing is its plain data', async () => {
      class Empty {}
      class Refund {
        constructor(readonly amount: number) {}
        describe() {
          return this.#format();
        }
        #format() {
          return `${this.amount}`;
        }
      }
      const { service } = await startContext();
      await service.execute('key', () => 'first', {
        process: 'default',
        fingerprint: [new Empty(), new Refund(1)],
      });
      const value = await service.execute('key', () => '', {
        process: 'default',
        fingerprint: [{}, { amount: 1 }],
      });
      expect({ value, warnings: logged('warn') }).toEqual({ value: 'first', warnings: [] });
    });

    it('the members of a Map count beside its own fields', async () => {
      const { service } = await startContext();
      const cart = (count) => Object.assign(new Map([['sku', count]]), { name: 'cart' });
      await service.execute('key', () => 1, { process: 'default', fingerprint: cart(1) });
      const error = await failureOf(
        service.execute('key', () => 2, { process: 'default', fingerprint: cart(2) }),
      );
      expect(error.code).toBe('IDEMPOTENCY_KEY_REUSED');
    });
  });
});

const json = (body) => ({ body, headers: { 'content-type': 'application/json' } });
const [ODD, EVEN] = ['9007199254740993', '9007199254740992'];

describe.each(
  ADAPTERS.flatMap((adapter) => [true, false].map((rawBody) => [adapter, { rawBody }] as const)),
)('an integer that JavaScript cannot hold, on %s with %j', (adapter, nest) => {
  it.each([
    [`{"order":${ODD}}`, `{"order":${EVEN}}`],
    [`{"order":${EVEN}}`, `{"order":${ODD}.0}`],
    [`[-${ODD}]`, `[-${EVEN}]`],
    [`{"a":${ODD},"b":${EVEN}}`, `{"a":${EVEN},"b":${ODD}}`],
    [`{"a\\"":["\\\\",${ODD}]}`, `{"a\\"":["\\\\",${EVEN}]}`],
    [`[${'9'.repeat(400)}]`, `[${'8'.repeat(400)}]`],
  ])('counts by its digits (%#)', async (one, other) => {
    const app = await startRoute(adapter, numbered, { nest });
    const first = await app.send(json(one));
    expectRefusal(await app.send(json(other)), 422, 'KEY_REUSED');
    expectReplay(first, await app.send(json(one)));
  });

  it('does not make order or white space count', async () => {
    const app = await startRoute(adapter, numbered, { nest });
    expectReplay(
      await app.send(json(`{"a":${ODD},"b":[1,-${ODD}]}`)),
      await app.send(json(`\ufeff{ "b" : [1.0, -${ODD}],\r\n"\\u0061": ${ODD} }`)),
    );
  });

  it('counts if the fingerprint option picks it, and not otherwise', async () => {
    const app = await startRoute(adapter, numbered, { nest, options: { fingerprint: 'body.id' } });
    const first = await app.send(json(`{"id":${ODD},"sentAt":1700000000000000001}`));
    expectReplay(first, await app.send(json(`{"id":${ODD},"sentAt":1700000000000000002}`)));
    expectRefusal(await app.send(json(`{"id":${EVEN}}`)), 422, 'KEY_REUSED');
  });

  it('leaves every other fingerprint as it is without rawBody', async () => {
    const store = new MemoryStore();
    const body = json(`{"a":${EVEN},"b":"${ODD}","c":1e23,"d":0.${ODD},"${ODD}":1}`);
    const plain = await startRoute(adapter, numbered, { module: { store } });
    const raw = await startRoute(adapter, numbered, { module: { store }, nest });
    expectReplay(await plain.send(body), await raw.send(body));
  });
});

it.each(ROUTES)('tells two such integers apart with no option, on $kind', async ({ start }) => {
  const app = await start(numbered);
  const send = (id) => app['send'](json(`{"id":1,"to":${id}}`));
  const first = await send(ODD);
  expectRefusal(await send(EVEN), 422, 'KEY_REUSED');
  expectReplay(first, await send(ODD));
});

it('tells them apart in a compressed body, and warns where it does not see the digits', async () => {
  const app = await startRoute('Express', numbered, { module: { maxRequestSize: 100 } });
  const zipped = (text) =>
    typed('application/json', gzipSync(text), { 'content-encoding': 'gzip' });
  await app.send(zipped(`[${ODD}]`));
  expectRefusal(await app.send(zipped(`[${EVEN}]`)), 422, 'KEY_REUSED');
  expect(logged('warn')).toEqual([]);
  await app.send({ key: 'large', ...json(`[${ODD}]`.padEnd(101)) });
  expect(logged('warn')).toEqual([expect.stringContaining('rawBody: true')]);
});

it.each([
  ['a scope', 'key', { scope: Number(ODD) }, 'past 2^53'],
  ['a tenant', 'key', { tenant: [Number(ODD)] }, 'past 2^53'],
  ['a key', { order: Number(ODD) }, { hashKey: true }, 'not an exact number'],
])(
  'refuses such an integer in %s, where its digits are gone',
  async (_name, key, options, reason) => {
    const { service } = await startContext();
    await expect(service.execute(key, () => 1, { process: 'pay', ...options })).rejects.toThrow(
      reason,
    );
  },
);

describe.each(ADAPTERS)('a header that a proxy has repeated, on %s', (adapter) => {
  it.each([
    ['k1', 'k1,k1'],
    ['k1', 'k1,k1,k1'],
    ['k1', 'k1,k1, k1'],
    ['k1', '"k1","k1"'],
    ['k1,k2', 'k1,k2,k1,k2'],
    ['"a, b"', '"a, b", "a, b"'],
  ])('%s replays as %s', async (key, repeated) => {
    const app = await startRoute(adapter, numbered);
    expectReplay(await app.send({ key }), await app.send({ key: repeated }));
  });

  it('leaves any other key with a comma whole', async () => {
    const [store, keys] = [new MemoryStore(), new Array<string>()];
    const claim = (key, given) => (keys.push(key), store.claim(key, given));
    const app = await startRoute(adapter, numbered, {
      module: { store: tampered(store, { claim }) },
    });
    for (const key of ['k1,k2', 'k,kk', ',', '"k,k"']) await app.send({ key });
    expect(keys).toEqual(['::k1%002ck2', '::k%002ckk', '::%002c', '::k%002ck']);
  });

  it('is one value to a path in key', async () => {
    const options = { key: 'headers.X-Event', header: false } as const;
    const app = await startRoute(adapter, numbered, { options });
    expectReplay(
      await app.send({ headers: { 'x-event': 'e1' } }),
      await app.send({ headers: { 'x-event': 'e1,e1' } }),
    );
  });

  it('stays as it is in a fingerprint, where a list may repeat a member', async () => {
    const app = await startRoute(adapter, numbered, { options: { fingerprint: 'headers.x-skus' } });
    await app.send({ headers: { 'x-skus': 'A' } });
    expectRefusal(await app.send({ headers: { 'x-skus': 'A,A' } }), 422, 'KEY_REUSED');
  });
});
