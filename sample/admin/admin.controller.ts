import { Controller, Get, NotFoundException, Param, UseGuards } from '@nestjs/common';
import { IdempotencyService } from 'nestjs-idempotency';
import type { Inspection, ListedFollowUp, ListedKey } from 'nestjs-idempotency';
import { AdminGuard } from './admin.guard.js';

const MAX_LISTED = 100;

/** For whoever is on call. These routes see the keys of every shop. */
@Controller('admin')
@UseGuards(AdminGuard)
export class AdminController {
  constructor(private readonly idempotency: IdempotencyService) {}

  /** The keys whose process died, and those whose handler threw after a step had started. */
  @Get('keys')
  async list(): Promise<ListedKey[]> {
    const abandoned = await takeFirst(this.idempotency.list({ state: 'abandoned' }));
    return [...abandoned, ...(await takeFirst(this.idempotency.list({ state: 'failed' })))];
  }

  @Get('keys/:ref')
  async inspect(@Param('ref') ref: string): Promise<Inspection> {
    const found = await this.idempotency.inspect(ref, { from: 'ref' });
    if (!found) throw new NotFoundException();
    // Not the stored response, which is the shop's own data.
    return { state: found.state, expiresAt: found.expiresAt, steps: found.steps };
  }

  /** The refunds and events that are still to come. */
  @Get('follow-ups')
  listFollowUps(): Promise<ListedFollowUp[]> {
    return takeFirst(this.idempotency.listFollowUps());
  }
}

async function takeFirst<T>(items: AsyncIterable<T>): Promise<T[]> {
  const taken: T[] = [];
  for await (const item of items) if (taken.push(item) === MAX_LISTED) break;
  return taken;
}
