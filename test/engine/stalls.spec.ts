import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { instanceOn } from '../support/instances.js';
import { block, tampered } from '../support/tools.js';

it('does not time out a call whose answer takes several long turns of the event loop to be read', async () => {
  const store = new MemoryStore();
  const claim = async (key, given) => {
    for (let turn = 0; turn < 6; turn++) {
      await nextTurn();
      block(60);
    }
    return store.claim(key, given);
  };
  const app = instanceOn(tampered(store, { claim }), { storeTimeout: 200 });
  expect(await app.call('key')).toBe('ran');
});
