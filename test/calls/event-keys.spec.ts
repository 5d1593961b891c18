// Nobody hears an event's refusal, so another context is other work, and an event with no usable key runs.
import { expect, it, jest } from '@jest/globals';
import { applyDecorators, Controller, UseGuards } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { ClientProxyFactory, EventPattern, MessagePattern, Transport } from '@nestjs/microservices';
import { Idempotent, MemoryStore } from 'nestjs-idempotency';
import { startApp } from '../support/apps.js';
import { freePort, LOOPBACK, until } from '../support/servers/process.js';
import { afterTest, logged } from '../support/tools.js';

async function start(
  options = {},
  { listen = EventPattern(['paid', 'refunded']), module = {} } = {},
) {
  const runs: unknown[] = [];
  @Controller()
  class Orders {
    @listen @Idempotent({ key: 'orderId', process: 'orders', ...options }) receive({ name }) {
      runs.push(name);
    }
  }
  const transport = {
    transport: Transport.TCP,
    options: { host: LOOPBACK, port: await freePort() },
  } as const;
  const app = await startApp('Express', {
    module,
    controllers: [Orders],
    setUp: (nest) => nest.connectMicroservice(transport).listen(),
  });
  const client = ClientProxyFactory.create(transport);
  afterTest(() => client.close());
  const count = (...types) => app.events.filter(({ type }) => types.includes(type)).length;
  const ended = () => runs.length + count('hit', 'rejected');
  /** Sends each event once the one before has ended, and gives the names of all that have run. */
  async function emit(...events: [pattern: string, payload: object][]) {
    for (const [pattern, payload] of events) {
      const before = ended();
      client.emit(pattern, payload);
      await until('the event', () => ended() > before && count('miss') === count('complete'));
    }
    return runs;
  }
  return { ...app, emit, client };
}

const paid = (name, fields = {}): [string, object] => ['paid', { name, orderId: 1, ...fields }];

it('runs each pattern of one handler once', async () => {
  const { emit } = await start();
  const refunded: [string, object] = ['refunded', { name: 'refund', orderId: 1 }];
  expect(await emit(paid('payment'), refunded, paid('again'), refunded)).toEqual([
    'payment',
    'refund',
  ]);
});

it.each([
  (id) => ({ tenantId: id }),
  (id) => ({ data: { shop_id: id } }),
  (id) => ({ order: { tenant: { tenantId: id } } }),
  (id) => ({ channel: 'web', order: { tenantId: id } }),
  (id) => ({ tenantId: 'platform', order: { shopId: id } }),
  (id) => ({ account: { id, balance: Math.random() } }),
])('runs one key once for each tenant (%#)', async (of) => {
  const { emit } = await start({}, { listen: EventPattern('paid') as MethodDecorator });
  const events = [paid('a', of('a')), paid('b', of('b')), paid('again', of('a'))];
  expect(await emit(...events)).toEqual(['a', 'b']);
});

it('does not let an event with no tenant stand for those that have one', async () => {
  const { emit } = await start({}, { listen: EventPattern('paid') as MethodDecorator });
  const events = [paid('none'), paid('b', { tenantId: 'b' }), paid('again', { meta: { tid: 1 } })];
  expect(await emit(...events)).toEqual(['none', 'b']);
});

it('leaves tenants to the app if it sets tenant', async () => {
  const { emit } = await start({ tenant: false });
  expect(await emit(paid('a', { tenantId: 'a' }), paid('b', { tenantId: 'b' }))).toEqual(['a']);
});

it('skips an event whose key is stored with no context, and stores nothing there itself', async () => {
  const { emit, service } = await start();
  await service.execute(1, () => undefined, { process: 'orders' });
  expect(await emit(paid('old'), paid('new', { orderId: 2 }))).toEqual(['new']);
  expect(await service.inspect(':orders:2', { from: 'ref' })).toBeUndefined();
});

it('still skips an event whose result was erased', async () => {
  const { emit, service, client } = await start({ scope: () => 'ann' });
  await emit(paid('first'));
  await service.resolve(2, { value: 'imported' }, { process: 'orders', scope: 'ann' });
  const { erased } = await service.erase({ scope: 'ann' });
  // These publish nothing to wait for, so two later events on the same connection stand in.
  for (const copy of [paid('again'), paid('imported', { orderId: 2 })]) client.emit(...copy);
  const runs = await emit(paid('third', { orderId: 3 }), paid('fourth', { orderId: 4 }));
  expect({ erased, runs }).toEqual({ erased: 2, runs: ['first', 'third', 'fourth'] });
});

it('lets whoever is on call find an event by its key, or by its ref if the key has several', async () => {
  const { emit, service } = await start();
  const options = { process: 'orders' };
  await emit(paid('first'));
  expect((await service.inspect(1, options))?.state).toBe('completed');
  expect(await service.resolve(1, { value: undefined }, options)).toBe(false);
  expect(await service.forget(1, options)).toBe(true);
  expect(await emit(paid('rerun'), ['refunded', { name: 'refund', orderId: 1 }])).toHaveLength(3);
  await expect(service.forget(1, options)).rejects.toThrow('several events');
  const forgotten: unknown[] = [];
  for await (const { key, ref } of service.list(options)) {
    forgotten.push([key, await service.forget(ref, { from: 'ref' })]);
  }
  expect(forgotten).toEqual(Array(2).fill(['1', true]));
});

it.each([
  ['no key', {}, undefined, 'returned nothing'],
  ['an empty key', {}, '', 'is empty'],
  ['a key that lacks its id', {}, 'order:undefined', 'lacks its id'],
  ['a rounded key', {}, 2 ** 60, 'not an exact number'],
  ['a key that cannot be read', { key: ({ order }) => order.id }, 1, 'threw'],
  ['no key, though one is required', { required: true }, undefined, 'is required'],
  ['no scope', { scope: 'misspelt' }, 1, 'returned nothing'],
])(
  'runs an event with %s, which nobody would send again, and logs why',
  async (_name, options, orderId, why) => {
    const { emit } = await start(options);
    expect(await emit(paid('one', { orderId }), paid('other', { orderId }))).toEqual([
      'one',
      'other',
    ]);
    expect(logged('error')).toEqual([
      expect.stringMatching(`Orders.receive ran a message.*${why}`),
    ]);
  },
);

it('tells an event by its key alone if its fingerprint finds nothing', async () => {
  const { emit } = await start({ fingerprint: 'misspelt' });
  expect(await emit(paid('one'), paid('again'))).toEqual(['one']);
  expect(logged('error')).toEqual([expect.stringContaining("only an event's key was compared")]);
});

it('runs an event once whose key was used for another, if nobody would keep it', async () => {
  const { emit, service } = await start({ fingerprint: 'name' });
  expect(await emit(paid('one'), paid('other'), paid('one'), paid('other'))).toEqual([
    'one',
    'other',
  ]);
  expect(logged('error')).toEqual([expect.stringContaining('ran a message as new work')]);
  const keys: unknown[] = [];
  for await (const { key } of service.list()) keys.push(key);
  expect(keys).toEqual(['1', '1']);
});

it('does not run an event that a guard has let pass as a replay, and that has changed since', async () => {
  const guard = {
    async canActivate(context) {
      if (await app.service.willReplay(context)) context.switchToRpc().getData().orderId = null;
      return true;
    },
  };
  const listen = applyDecorators(EventPattern<string>('paid'), UseGuards(guard));
  const app = await start({ scope: () => 'user' }, { listen });
  expect(await app.emit(paid('one'), paid('unchecked'))).toEqual(['one']);
  expect(logged('error')).toContainEqual(expect.stringContaining('rejected a message'));
});

it('hashes a key that is too long', async () => {
  const { emit } = await start();
  const long = (end) => ({ orderId: 'k'.repeat(300) + end });
  const events = [paid('a', long('a')), paid('b', long('b')), paid('again', long('a'))];
  expect(await emit(...events)).toEqual(['a', 'b']);
});

it('finds a server that the container does not list, as with @nestjs/microservices 11.1.3', async () => {
  const listing = jest.spyOn(ModulesContainer.prototype, 'addRpcTarget').mockReturnValue();
  afterTest(() => listing.mockRestore());
  const { emit } = await start({}, { listen: MessagePattern('paid') });
  // Only its server knows that this is no request, which would be refused.
  expect(await emit(paid('keyless', { orderId: null }))).toEqual(['keyless']);
});

it('gives an event these rules when it is sent to a handler of requests', async () => {
  const store = new MemoryStore();
  const dead = { token: 'dead', fingerprint: '', lease: 1, ttl: 60_000, mayTakeOver: false };
  await store.claim(':orders:1', dead);
  const { emit } = await start({}, { listen: MessagePattern('paid'), module: { store } });
  expect(await emit(paid('abandoned'), paid('keyless', { orderId: null }))).toEqual([
    'abandoned',
    'keyless',
  ]);
});
