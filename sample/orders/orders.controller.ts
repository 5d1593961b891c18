import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { Body, Controller, Get, Post, UseGuards } from '@nestjs/common';
import { Type } from 'class-transformer';
import { IsInt, IsNotEmpty, Min } from 'class-validator';
import { Idempotent } from 'nestjs-idempotency';
import { ApiKeyGuard } from '../tenants/api-key.guard.js';

/** Long enough for a duplicate to arrive while the first request runs. */
const WORK_TIME = 300;

export class NewOrder {
  @IsNotEmpty() item!: string;
  @Type(() => Number) @IsInt() @Min(1) quantity = 1;
}

interface Order {
  id: string;
  item: string;
  quantity: number;
}

@Controller('orders')
@UseGuards(ApiKeyGuard)
export class OrdersController {
  private runs = 0;

  @Post()
  @Idempotent({ ttl: '1h' })
  async create(@Body() { item, quantity }: NewOrder): Promise<Order> {
    this.runs++;
    await sleep(WORK_TIME);
    return { id: randomUUID(), item, quantity };
  }

  /** How often this instance has run the handler above. */
  @Get('runs')
  countRuns(): { runs: number } {
    return { runs: this.runs };
  }
}
