import { Controller, Get, Header } from '@nestjs/common';
import { IdempotencyService, type ConfigSnapshot, type ProtectedHandler } from 'nestjs-idempotency';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';

/** A real app keeps these routes off the public network. */
@Controller()
export class OperationsController {
  private readonly registry = new Registry();

  constructor(private readonly idempotency: IdempotencyService) {
    collectIdempotencyMetrics(idempotency, { registry: this.registry });
  }

  @Get('metrics')
  @Header('Content-Type', Registry.PROMETHEUS_CONTENT_TYPE)
  metrics(): Promise<string> {
    return this.registry.metrics();
  }

  @Get('debug/idempotency')
  describe(): { config: ConfigSnapshot; handlers: ProtectedHandler[] } {
    return { config: this.idempotency.config, handlers: this.idempotency.handlers };
  }
}
