import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { down, gate, tampered } from '../support/tools.js';
import { codeOf, collect } from './support.js';

describe('ping', () => {
  it.each([
    ['fails', () => tampered(new MemoryStore(), { claim: down })],
    ['hangs', () => tampered(new MemoryStore(), { claim: () => gate().pass().then(down) })],
    ['is full', () => new MemoryStore({ maxBytes: 1 })],
  ])('rejects if the store %s', async (_, newStore) => {
    const { service, events } = await startContext({
      module: { store: newStore(), storeTimeout: 50 },
    });
    expect({
      code: await codeOf(service.ping()),
      events: events.map(({ type, process, ref }) => ({ type, process, ref })),
    }).toEqual({
      code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
      events: [{ type: 'error', process: 'ping', ref: undefined }],
    });
  });

  it('leaves no key behind', async () => {
    const store = new MemoryStore();
    const { app, service } = await startContext({ module: { store } });
    await Promise.all([service.ping(), service.ping()]);
    await app.close();
    expect((await collect(store.list(''))).flat()).toEqual([]);
  });
});
