// The sender of an event in the same process never hears of a refusal either.
import { expect, it } from '@jest/globals';
import { CqrsModule, EventBus, EventsHandler } from '@nestjs/cqrs';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Idempotent } from 'nestjs-idempotency';
import { startContext } from '../../support/apps.js';
import { until } from '../../support/servers/process.js';

class Paid {
  constructor(
    readonly label: string,
    readonly orderId?: number,
    readonly tenantId?: string,
  ) {}
}
class Refunded extends Paid {}

const EVENTS = [
  new Paid('a', 1, 'a'),
  new Paid('b', 1, 'b'),
  new Paid('duplicate', 1, 'a'),
  new Refunded('refund', 1, 'a'),
  new Paid('keyless'),
];

async function expectEachOnce(runs: string[], { events }, send: (event: Paid) => unknown) {
  for (const event of EVENTS) await send(event);
  await until(
    'every event',
    () => runs.length + events.filter(({ type }) => type === 'hit').length === 5,
  );
  expect(runs.sort()).toEqual(['a', 'b', 'keyless', 'refund']);
}

it('@OnEvent', async () => {
  const runs: string[] = [];
  class Listener {
    @OnEvent('paid') @OnEvent('refunded') @Idempotent({ key: 'orderId' }) async handle({ label }) {
      runs.push(label);
    }
  }
  const started = await startContext({
    imports: [EventEmitterModule.forRoot()],
    providers: [Listener],
  });
  const emitter = started.app.get(EventEmitter2);
  await expectEachOnce(runs, started, (event) =>
    emitter.emit(event.constructor.name.toLowerCase(), event),
  );
});

it('@OnEvent finds the tenant in a later argument', async () => {
  const runs: string[] = [];
  class Listener {
    @OnEvent('paid') @Idempotent({ key: (id) => id }) async handle(_id, { tenantId }) {
      runs.push(tenantId);
    }
  }
  const imports = [EventEmitterModule.forRoot()];
  const emitter = (await startContext({ imports, providers: [Listener] })).app.get(EventEmitter2);
  for (const tenantId of 'aba') await emitter.emitAsync('paid', 1, { tenantId });
  expect(runs).toEqual(['a', 'b']);
});

it('@OnEvent takes an event for the same one, whatever else is emitted with it', async () => {
  let runs = 0;
  class Listener {
    @OnEvent('paid') @Idempotent({ key: 'orderId' }) async handle() {
      runs++;
    }
  }
  const imports = [EventEmitterModule.forRoot()];
  const emitter = (await startContext({ imports, providers: [Listener] })).app.get(EventEmitter2);
  await emitter.emitAsync('paid', EVENTS[0]);
  await emitter.emitAsync('paid', EVENTS[0], { source: 'sweep' });
  expect(runs).toBe(1);
});

it('@EventsHandler', async () => {
  const runs: string[] = [];
  @EventsHandler(Paid, Refunded)
  class Handler {
    @Idempotent({ key: 'orderId' }) async handle({ label }) {
      runs.push(label);
    }
  }
  const started = await startContext({ imports: [CqrsModule.forRoot()], providers: [Handler] });
  await expectEachOnce(runs, started, (event) => started.app.get(EventBus).publish(event));
});
