import { test } from 'node:test';
import { Test } from '@nestjs/testing';
import { IdempotencyModule, type IdempotencyStore } from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';
import { idempotencyModule } from './guides/shared-store.js';
import { AppModule } from './setup.js';

declare function connect(): IdempotencyStore;

// #region store
await Test.createTestingModule({ imports: [AppModule] })
  .overrideModule(idempotencyModule)
  .useModule(IdempotencyModule.forRoot())
  .compile();
// #endregion

// #region contract
for (const { name, run } of storeContract(connect, { createPeer: connect })) await test(name, run);
// #endregion
