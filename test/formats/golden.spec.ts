// What released versions have stored. The fixtures are never rewritten: a changed hash would rerun
// or refuse retries across a deploy. A new format gets a new folder beside the old.
import { describe, expect, it } from '@jest/globals';
import { keyValueStore } from 'nestjs-idempotency';
import { describeFrozen } from './frozen/suite.js';
import { compareAndSetTexts, keyValueTexts } from './frozen/texts.js';
import { claim, COMPLETED, describeGolden, stored } from './golden.js';
import { SCENARIOS } from './scenarios.js';

describeGolden(SCENARIOS);

it("reads and reproduces a key-value cache's entry", async () => {
  const cache = new Map([['old', stored.keyValue]]);
  const store = keyValueStore(cache);
  await store.complete('new', claim, COMPLETED.record);
  expect({
    read: await store.get('old'),
    written: cache.get('new').replace(/"expiresAt":\d+/, '"expiresAt":32503680000000'),
  }).toEqual({ read: COMPLETED, written: stored.keyValue });
});

describe('compareAndSetStore', () => describeFrozen(compareAndSetTexts()));
describe('keyValueStore', () => describeFrozen(keyValueTexts()));
