import { test } from 'node:test';
import { Test } from '@nestjs/testing';
import { IDEMPOTENCY_STORE, MemoryStore, type IdempotencyStore } from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';
import { AppModule } from './setup.js';

declare function connect(): IdempotencyStore;

// #region store
await Test.createTestingModule({ imports: [AppModule] })
  .overrideProvider(IDEMPOTENCY_STORE)
  .useValue(new MemoryStore())
  .compile();
// #endregion

// #region contract
for (const { name, run } of storeContract(connect, { createPeer: connect })) await test(name, run);
// #endregion
