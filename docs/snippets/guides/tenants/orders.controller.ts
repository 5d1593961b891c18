import { Body, Controller, Post, Req, UseGuards } from '@nestjs/common';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type { PoolClient } from 'pg';
import { SignInGuard, type SignedIn } from './sign-in.guard.js';

@Controller('orders')
@UseGuards(SignInGuard)
export class OrdersController {
  @Post()
  @Idempotent({ required: true, transactional: true })
  async create(
    @Req() { user }: SignedIn,
    @Body('item') item: string,
    @CurrentAttempt() { tx }: Attempt<PoolClient>,
  ) {
    const sql = 'INSERT INTO orders (tenant, item) VALUES ($1, $2) RETURNING *';
    const { rows } = await tx.query<{ id: number }>(sql, [user.tenant, item]);
    return rows[0];
  }
}
