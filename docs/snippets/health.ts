import { Controller, Get } from '@nestjs/common';
import {
  HealthCheck,
  HealthCheckService,
  HealthIndicatorService,
  type HealthCheckResult,
} from '@nestjs/terminus';
import { IdempotencyService } from 'nestjs-idempotency';

@Controller('health')
export class HealthController {
  constructor(
    private readonly health: HealthCheckService,
    private readonly indicators: HealthIndicatorService,
    private readonly idempotency: IdempotencyService,
  ) {}

  @Get('ready')
  @HealthCheck()
  ready(): Promise<HealthCheckResult> {
    const store = this.indicators.check('idempotency');
    return this.health.check([
      () =>
        this.idempotency.ping().then(
          () => store.up(),
          () => store.down('The store takes no writes.'),
        ),
    ]);
  }
}
