import { expect, it } from '@jest/globals';
import { Injectable, Scope } from '@nestjs/common';
import { CurrentAttempt, Idempotent, SkipIdempotency } from 'nestjs-idempotency';
import { of } from 'rxjs';
import { startContext } from '../support/apps.js';
import { failureOf, logged } from '../support/tools.js';

function billing(scope = Scope.DEFAULT) {
  let runs = 0;
  @Injectable({ scope })
  class Billing {
    @Idempotent({ key: 'order.id' })
    async charge(_input, @CurrentAttempt() attempt?) {
      return { run: ++runs, key: attempt.key };
    }
    @Idempotent({
      key: (_tenant, id) => id,
      scope: (tenant) => tenant,
      fingerprint: true,
      required: true,
    })
    async refund(_tenant, _id, _amount?) {
      return ++runs;
    }
  }
  return Billing;
}
const order = { order: { id: 7 } };

it('protects a method, with a namespace of its own, and gives it its attempt', async () => {
  const Billing = billing();
  const service = (await startContext({ providers: [Billing] })).app.get(Billing);
  expect([await service.charge(order), await service.charge(order)]).toEqual(
    Array(2).fill({ run: 1, key: '7' }),
  );
  expect({
    first: await service.refund('a', 7),
    retry: await service.refund('a', 7),
    otherArgument: await service.refund('b', 7),
  }).toEqual({ first: 2, retry: 2, otherArgument: 3 });
  expect((await failureOf(service.refund('a', 7, 'more'))).code).toBe('IDEMPOTENCY_KEY_REUSED');
  expect((await failureOf(service.refund(undefined, 7))).message).toContain(
    'scope option returned nothing',
  );
  expect(service.charge.name).toBe('charge');
});

it.each([Scope.REQUEST, Scope.TRANSIENT])(
  'protects each instance of a scoped provider (%i)',
  async (scope) => {
    const Billing = billing(scope);
    const { app } = await startContext({ providers: [Billing] });
    expect([
      await (await app.resolve(Billing)).charge(order),
      await (await app.resolve(Billing)).charge(order),
    ]).toMatchObject([{ run: 1 }, { run: 1 }]);
  },
);

it('keeps two apps in one process apart', async () => {
  const Billing = billing();
  const apps = [
    await startContext({ providers: [Billing] }),
    await startContext({ providers: [Billing] }),
  ];
  expect([
    await apps[0].app.get(Billing).charge(order),
    await apps[1].app.get(Billing).charge(order),
  ]).toMatchObject([{ run: 1 }, { run: 2 }]);
});

it('protects an instance from a factory, and refuses one that Nest has never seen', async () => {
  const Billing = billing();
  const service = (
    await startContext({ providers: [{ provide: 'billing', useFactory: () => new Billing() }] })
  ).app.get('billing');
  expect([await service.charge(order), await service.charge(order)]).toMatchObject([
    { run: 1 },
    { run: 1 },
  ]);
  expect((await failureOf(new Billing().charge(order))).message).toContain('rather than use new');
});

it('protects a method that an override reaches through super, decorated or not', async () => {
  const Billing = billing();
  class Plain extends Billing {
    @SkipIdempotency()
    override async charge(input) {
      return super.charge(input);
    }
  }
  class Decorated extends Billing {
    @Idempotent({ key: 'order.id' })
    override async charge(input) {
      return super.charge(input);
    }
  }
  const { app } = await startContext({ providers: [Plain, Decorated] });
  const runs: number[] = [];
  for (const host of [Plain, Decorated, Plain, Decorated]) {
    runs.push((await app.get(host).charge(order)).run);
  }
  expect(runs).toEqual([1, 2, 1, 2]);
});

it('keeps apart the subclasses of one consumer, also in what they reach through super', async () => {
  const sent: string[] = [];
  class Sender {
    @Idempotent({ key: 'id', process: 'send' }) async send(_event) {
      sent.push(this.constructor.name);
    }
  }
  class Email extends Sender {
    @Idempotent() override async send(event) {
      await super.send(event);
    }
  }
  class Sms extends Sender {
    @Idempotent({ process: 'sms' }) override async send(event) {
      await super.send(event);
    }
  }
  const { app } = await startContext({ providers: [Email, Sms] });
  for (const host of [Email, Sms, Email, Sms]) await app.get(host).send({ id: 1 });
  expect(sent).toEqual(['Email', 'Sms']);
});

it('does not record an Observable that nobody has subscribed to', async () => {
  class Lazy {
    @Idempotent({ key: () => 1 }) async run() {
      return of(1);
    }
  }
  const { app } = await startContext({ providers: [Lazy] });
  expect((await failureOf(app.get(Lazy).run())).message).toContain('lastValueFrom');
});

it("is not broken by a module's scope and fingerprint that are written for requests", async () => {
  const Billing = billing();
  const module = {
    scope: (request) => request.user.id,
    fingerprint: (request) => request.body.amount,
  };
  const service = (await startContext({ providers: [Billing], module })).app.get(Billing);
  expect([await service.charge(order), await service.charge(order)]).toMatchObject([
    { run: 1 },
    { run: 1 },
  ]);
  expect(logged('warn')).toEqual([expect.stringContaining('share their keys')]);
});
