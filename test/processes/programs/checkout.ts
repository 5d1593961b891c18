// A Nest app on PostgreSQL with a checkout, and the crashTest that a user would write for it. It knows no test runner.
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  CurrentAttempt,
  FollowUp,
  IdempotencyModule,
  IdempotencyService,
  Idempotent,
  type Attempt,
  type FollowUpCall,
} from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { crashTest } from 'nestjs-idempotency/testing';
import pg from 'pg';

export async function crashCheckout({ undo }: { undo?: 'refund' }) {
  const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
  const name = `t${randomUUID().slice(0, 8)}`;
  const store = new PostgresStore(pool, { table: name });
  await store.migrate();
  await pool.query(`CREATE TABLE ${name}_orders ()`);
  const [charges, events] = [new Set<string>(), new Set<string>()];

  @Controller('checkout')
  class Checkout {
    @Post()
    @Idempotent({ required: true, transactional: true })
    async checkout(@CurrentAttempt() attempt: Attempt<pg.PoolClient>) {
      const charge = () => void charges.add(attempt.deriveKey('charge'));
      await attempt.step('charge', charge, { transactional: false, undo });
      await attempt.tx.query(`INSERT INTO ${name}_orders DEFAULT VALUES`);
      await attempt.afterCommit('paid', {});
    }

    @FollowUp('refund')
    refund({ stepKey }: FollowUpCall) {
      charges.delete(stepKey);
    }

    @FollowUp('paid')
    publish({ key }: FollowUpCall) {
      events.add(key);
    }
  }
  @Module({ imports: [IdempotencyModule.forRoot({ store })], controllers: [Checkout] })
  class Root {}

  const app = await NestFactory.create(Root, { logger: false, forceCloseConnections: true });
  await app.listen(0, '127.0.0.1');
  const url = `${await app.getUrl()}/checkout`;
  try {
    const { scenarios } = await crashTest(app.get(IdempotencyService), {
      run: (key) => fetch(url, { method: 'POST', headers: { 'idempotency-key': key } }),
      async check() {
        const { rowCount: orders } = await pool.query(`SELECT FROM ${name}_orders`);
        assert.deepEqual([charges.size, events.size], [orders, orders]);
      },
    });
    assert.equal(scenarios.length, 10);
  } finally {
    await app.close();
    await pool.end();
  }
}
