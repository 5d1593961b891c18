import {
  Body,
  Controller,
  Injectable,
  Logger,
  Post,
  type CallHandler,
  type ExecutionContext,
  type INestApplication,
  type NestInterceptor,
} from '@nestjs/common';
import { IdempotencyModule, Idempotent, isReplay } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { SwaggerModule, type OpenAPIObject } from '@nestjs/swagger';
import { tap } from 'rxjs';

@Controller()
export class WebhooksController {
  // #region webhook
  @Post('webhooks/payments')
  @Idempotent({
    key: 'body.id',
    process: 'payment-webhook',
    header: false,
    scope: false,
    fingerprint: false,
  })
  receive(@Body() event: { id: string }) {
    return { received: event.id };
  }
  // #endregion
}

// #region scope
IdempotencyModule.forRoot({
  scope: ({ user }: { user?: { tenant: string; id: string } }) => [user?.tenant, user?.id],
});
// #endregion

// #region audit
@Injectable()
export class AuditInterceptor implements NestInterceptor {
  intercept(context: ExecutionContext, next: CallHandler) {
    const audit = () => Logger.log(`Ran ${context.getHandler().name}`);
    return next.handle().pipe(tap(() => isReplay(context) || audit()));
  }
}
// #endregion

export function publish(app: INestApplication, config: Omit<OpenAPIObject, 'paths'>) {
  // #region swagger
  const document = SwaggerModule.createDocument(app, config);
  SwaggerModule.setup('docs', app, documentIdempotency(app, document));
  // #endregion
}
