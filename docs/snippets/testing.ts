import { test } from 'node:test';
import type { CallHandler } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import {
  IDEMPOTENCY_STORE,
  IdempotencyInterceptor,
  MemoryStore,
  type IdempotencyStore,
} from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';
import { AppModule } from './setup.js';

declare function connect(): IdempotencyStore;

// #region store
await Test.createTestingModule({ imports: [AppModule] })
  .overrideProvider(IDEMPOTENCY_STORE)
  .useValue(new MemoryStore())
  .compile();
// #endregion

// #region interceptor
await Test.createTestingModule({ imports: [AppModule] })
  .overrideProvider(IdempotencyInterceptor)
  .useValue({ intercept: (_context: unknown, next: CallHandler) => next.handle() })
  .compile();
// #endregion

// #region contract
for (const { name, run } of storeContract(connect, { createPeer: connect })) await test(name, run);
// #endregion
