import { Controller, Get, Header, Logger, type INestApplication } from '@nestjs/common';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency';
import { instrumentIdempotency } from 'nestjs-idempotency/opentelemetry';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';

declare const app: INestApplication;
declare const idempotency: IdempotencyService;
declare const [newKey, oldKey]: [string, string];

// #region cors
app.enableCors({
  origin: 'https://shop.example',
  allowedHeaders: ['Authorization', 'Content-Type', 'Idempotency-Key'],
  exposedHeaders: ['Idempotency-Replayed', 'Retry-After'],
});
// #endregion

// #region encryption
IdempotencyModule.forRoot({ encryption: { keys: [newKey, oldKey] } });
// #endregion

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

// #region opentelemetry
instrumentIdempotency(app.get(IdempotencyService));
// #endregion
