import { Controller, Get, Header, Logger } from '@nestjs/common';
import { IdempotencyService } from 'nestjs-idempotency';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';

declare const idempotency: IdempotencyService;

// #region events
idempotency.events$.subscribe((event) => {
  if (event.type === 'takeover') Logger.warn(`Check ${event.process} ${JSON.stringify(event.key)}`);
});
// #endregion

// #region prometheus
@Controller('metrics') // keep it off the public network
export class MetricsController {
  private readonly registry = new Registry();

  constructor(idempotency: IdempotencyService) {
    collectIdempotencyMetrics(idempotency, { registry: this.registry });
  }

  @Get()
  @Header('Content-Type', Registry.PROMETHEUS_CONTENT_TYPE)
  metrics(): Promise<string> {
    return this.registry.metrics();
  }
}
// #endregion
