import { expect, it } from '@jest/globals';
import { TerminusModule } from '@nestjs/terminus';
import { MemoryStore } from 'nestjs-idempotency';
import { HealthController } from '../../../docs/snippets/health.js';
import { startApp } from '../../support/apps.js';
import { down, tampered } from '../../support/tools.js';

it("the Terminus recipe is ready only while the store takes writes, and quotes no store's error", async () => {
  const store = new MemoryStore();
  let claim = store.claim.bind(store);
  const app = await startApp('Express', {
    module: { store: tampered(store, { claim: (key, given) => claim(key, given) }) },
    imports: [TerminusModule],
    controllers: [HealthController],
  });
  const check = async () => {
    const { status, json } = await app.send({ method: 'GET', path: '/health/ready', key: null });
    return { status, details: json.details };
  };
  const up = { status: 200, details: { idempotency: { status: 'up' } } };

  expect(await check()).toEqual(up);
  claim = down;
  expect(await check()).toEqual({
    status: 503,
    details: { idempotency: { status: 'down', message: 'The store takes no writes.' } },
  });
  claim = store.claim.bind(store);
  expect(await check()).toEqual(up);
  expect(app.events.filter(({ type }) => type !== 'error')).toEqual([]);
});
