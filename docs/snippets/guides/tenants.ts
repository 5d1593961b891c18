import type { ExecutionContext } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency';

// #region tenant
function tenantOf(context?: ExecutionContext) {
  if (context?.getType() !== 'http') return undefined;
  return context.switchToHttp().getRequest<{ user?: { clinicId: string } }>().user?.clinicId;
}

IdempotencyModule.forRoot({ tenant: tenantOf });
// #endregion
